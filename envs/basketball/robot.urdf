<?xml version="1.0"?>
<!-- Metres, kilograms and radians; x points at the court and z up. With every joint at zero,
     the three pads of each hand cradle a ball of radius 0.12 at (0.42, 0, 1.09). -->
<robot name="thrower">
  <material name="shell"><color rgba="0.85 0.87 0.9 1"/></material>
  <material name="trim"><color rgba="0.15 0.35 0.7 1"/></material>
  <material name="pad"><color rgba="0.2 0.2 0.23 1"/></material>
  <link name="torso">
    <inertial><origin xyz="0 0 0"/><mass value="0"/><inertia ixx="0" iyy="0" izz="0" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="-0.03 0 1.2"/><geometry><box size="0.2 0.3 0.5"/></geometry><material name="trim"/></visual>
    <collision><origin xyz="-0.03 0 1.2"/><geometry><box size="0.2 0.3 0.5"/></geometry></collision>
    <visual><origin xyz="-0.03 0 0.5"/><geometry><cylinder radius="0.07" length="0.9"/></geometry><material name="trim"/></visual>
    <visual><origin xyz="-0.03 0 0.03"/><geometry><cylinder radius="0.28" length="0.06"/></geometry><material name="trim"/></visual>
    <visual><origin xyz="-0.02 0 1.57"/><geometry><sphere radius="0.11"/></geometry><material name="trim"/></visual>
    <visual><origin xyz="0 0 1.4" rpy="0 1.571 1.571"/><geometry><capsule radius="0.05" length="0.400"/></geometry><material name="trim"/></visual>
  </link>

  <!-- The left arm -->
  <joint name="left_shoulder_yaw" type="revolute">
    <parent link="torso"/><child link="left_shoulder"/><origin xyz="0 0.22 1.4"/><axis xyz="0 0 1"/>
    <limit lower="-0.8" upper="0.8" effort="12" velocity="3"/>
  </joint>
  <link name="left_shoulder">
    <inertial><origin xyz="0 0 0"/><mass value="0.3"/><inertia ixx="0.001" iyy="0.001" izz="0.001" ixy="0" ixz="0" iyz="0"/></inertial>
  </link>
  <joint name="left_shoulder_pitch" type="revolute">
    <parent link="left_shoulder"/><child link="left_shoulder_cap"/><origin xyz="0 0 0"/><axis xyz="0 -1 0"/>
    <limit lower="-0.6" upper="2.4" effort="20" velocity="6"/>
  </joint>
  <link name="left_shoulder_cap">
    <inertial><origin xyz="0 0 0"/><mass value="0.3"/><inertia ixx="0.001" iyy="0.001" izz="0.001" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0"/><geometry><sphere radius="0.065"/></geometry><material name="pad"/></visual>
  </link>
  <joint name="left_shoulder_roll" type="revolute">
    <parent link="left_shoulder_cap"/><child link="left_upper_arm"/><origin xyz="0 0 0"/><axis xyz="1 0 0"/>
    <limit lower="-0.6" upper="0.6" effort="12" velocity="3"/>
  </joint>
  <link name="left_upper_arm">
    <inertial><origin xyz="0.01 0 -0.15"/><mass value="1.2"/><inertia ixx="0.01" iyy="0.01" izz="0.01" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0.01 0 -0.15" rpy="0 3.075 0"/><geometry><capsule radius="0.042" length="0.301"/></geometry><material name="shell"/></visual>
    <collision><origin xyz="0.01 0 -0.15" rpy="0 3.075 0"/><geometry><capsule radius="0.042" length="0.301"/></geometry></collision>
  </link>
  <joint name="left_elbow" type="revolute">
    <parent link="left_upper_arm"/><child link="left_elbow_cap"/><origin xyz="0.02 0 -0.3"/><axis xyz="0 -1 0"/>
    <limit lower="-0.9" upper="1.4" effort="12" velocity="5"/>
  </joint>
  <link name="left_elbow_cap">
    <inertial><origin xyz="0 0 0"/><mass value="0.2"/><inertia ixx="0.001" iyy="0.001" izz="0.001" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0"/><geometry><sphere radius="0.05"/></geometry><material name="pad"/></visual>
  </link>
  <joint name="left_forearm_roll" type="revolute">
    <parent link="left_elbow_cap"/><child link="left_forearm"/><origin xyz="0 0 0"/><axis xyz="0.822 -0.308 -0.479"/>
    <limit lower="-1" upper="1" effort="3" velocity="3"/>
  </joint>
  <link name="left_forearm">
    <inertial><origin xyz="0.12 -0.045 -0.07"/><mass value="0.7"/><inertia ixx="0.005" iyy="0.005" izz="0.005" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0.12 -0.045 -0.07" rpy="0 2.071 -0.359"/><geometry><capsule radius="0.033" length="0.292"/></geometry><material name="shell"/></visual>
    <collision><origin xyz="0.12 -0.045 -0.07" rpy="0 2.071 -0.359"/><geometry><capsule radius="0.033" length="0.292"/></geometry></collision>
  </link>
  <joint name="left_wrist" type="revolute">
    <parent link="left_forearm"/><child link="left_hand"/><origin xyz="0.24 -0.09 -0.14"/><axis xyz="0 -1 0"/>
    <limit lower="-1" upper="1" effort="5" velocity="4"/>
  </joint>
  <link name="left_hand">
    <inertial><origin xyz="0.11 -0.02 -0.01"/><mass value="0.3"/><inertia ixx="0.002" iyy="0.002" izz="0.002" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0.055 -0.01 -0.005" rpy="0 1.66 -0.18"/><geometry><capsule radius="0.02" length="0.112"/></geometry><material name="pad"/></visual>
    <visual><origin xyz="0.084 -0.046 0.017" rpy="0 0.932 -2.353"/><geometry><capsule radius="0.015" length="0.091"/></geometry><material name="pad"/></visual>
    <visual><origin xyz="0.058 -0.072 0.044"/><geometry><sphere radius="0.025"/></geometry><material name="pad"/></visual>
    <collision><origin xyz="0.058 -0.072 0.044"/><geometry><sphere radius="0.025"/></geometry></collision>
    <visual><origin xyz="0.163 -0.044 0" rpy="0 1.394 -0.435"/><geometry><capsule radius="0.015" length="0.118"/></geometry><material name="pad"/></visual>
    <visual><origin xyz="0.215 -0.069 0.011"/><geometry><sphere radius="0.025"/></geometry><material name="pad"/></visual>
    <collision><origin xyz="0.215 -0.069 0.011"/><geometry><sphere radius="0.025"/></geometry></collision>
    <visual><origin xyz="0.131 -0.013 0.023" rpy="0 0.596 0.334"/><geometry><capsule radius="0.015" length="0.080"/></geometry><material name="pad"/></visual>
    <visual><origin xyz="0.153 -0.005 0.057"/><geometry><sphere radius="0.025"/></geometry><material name="pad"/></visual>
    <collision><origin xyz="0.153 -0.005 0.057"/><geometry><sphere radius="0.025"/></geometry></collision>
  </link>

  <!-- The right arm -->
  <joint name="right_shoulder_yaw" type="revolute">
    <parent link="torso"/><child link="right_shoulder"/><origin xyz="0 -0.22 1.4"/><axis xyz="0 0 1"/>
    <limit lower="-0.8" upper="0.8" effort="12" velocity="3"/>
  </joint>
  <link name="right_shoulder">
    <inertial><origin xyz="0 0 0"/><mass value="0.3"/><inertia ixx="0.001" iyy="0.001" izz="0.001" ixy="0" ixz="0" iyz="0"/></inertial>
  </link>
  <joint name="right_shoulder_pitch" type="revolute">
    <parent link="right_shoulder"/><child link="right_shoulder_cap"/><origin xyz="0 0 0"/><axis xyz="0 -1 0"/>
    <limit lower="-0.6" upper="2.4" effort="20" velocity="6"/>
  </joint>
  <link name="right_shoulder_cap">
    <inertial><origin xyz="0 0 0"/><mass value="0.3"/><inertia ixx="0.001" iyy="0.001" izz="0.001" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0"/><geometry><sphere radius="0.065"/></geometry><material name="pad"/></visual>
  </link>
  <joint name="right_shoulder_roll" type="revolute">
    <parent link="right_shoulder_cap"/><child link="right_upper_arm"/><origin xyz="0 0 0"/><axis xyz="1 0 0"/>
    <limit lower="-0.6" upper="0.6" effort="12" velocity="3"/>
  </joint>
  <link name="right_upper_arm">
    <inertial><origin xyz="0.01 0 -0.15"/><mass value="1.2"/><inertia ixx="0.01" iyy="0.01" izz="0.01" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0.01 0 -0.15" rpy="0 3.075 0"/><geometry><capsule radius="0.042" length="0.301"/></geometry><material name="shell"/></visual>
    <collision><origin xyz="0.01 0 -0.15" rpy="0 3.075 0"/><geometry><capsule radius="0.042" length="0.301"/></geometry></collision>
  </link>
  <joint name="right_elbow" type="revolute">
    <parent link="right_upper_arm"/><child link="right_elbow_cap"/><origin xyz="0.02 0 -0.3"/><axis xyz="0 -1 0"/>
    <limit lower="-0.9" upper="1.4" effort="12" velocity="5"/>
  </joint>
  <link name="right_elbow_cap">
    <inertial><origin xyz="0 0 0"/><mass value="0.2"/><inertia ixx="0.001" iyy="0.001" izz="0.001" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0"/><geometry><sphere radius="0.05"/></geometry><material name="pad"/></visual>
  </link>
  <joint name="right_forearm_roll" type="revolute">
    <parent link="right_elbow_cap"/><child link="right_forearm"/><origin xyz="0 0 0"/><axis xyz="0.822 0.308 -0.479"/>
    <limit lower="-1" upper="1" effort="3" velocity="3"/>
  </joint>
  <link name="right_forearm">
    <inertial><origin xyz="0.12 0.045 -0.07"/><mass value="0.7"/><inertia ixx="0.005" iyy="0.005" izz="0.005" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0.12 0.045 -0.07" rpy="0 2.071 0.359"/><geometry><capsule radius="0.033" length="0.292"/></geometry><material name="shell"/></visual>
    <collision><origin xyz="0.12 0.045 -0.07" rpy="0 2.071 0.359"/><geometry><capsule radius="0.033" length="0.292"/></geometry></collision>
  </link>
  <joint name="right_wrist" type="revolute">
    <parent link="right_forearm"/><child link="right_hand"/><origin xyz="0.24 0.09 -0.14"/><axis xyz="0 -1 0"/>
    <limit lower="-1" upper="1" effort="5" velocity="4"/>
  </joint>
  <link name="right_hand">
    <inertial><origin xyz="0.11 0.02 -0.01"/><mass value="0.3"/><inertia ixx="0.002" iyy="0.002" izz="0.002" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0.055 0.01 -0.005" rpy="0 1.66 0.18"/><geometry><capsule radius="0.02" length="0.112"/></geometry><material name="pad"/></visual>
    <visual><origin xyz="0.084 0.046 0.017" rpy="0 0.932 2.353"/><geometry><capsule radius="0.015" length="0.091"/></geometry><material name="pad"/></visual>
    <visual><origin xyz="0.058 0.072 0.044"/><geometry><sphere radius="0.025"/></geometry><material name="pad"/></visual>
    <collision><origin xyz="0.058 0.072 0.044"/><geometry><sphere radius="0.025"/></geometry></collision>
    <visual><origin xyz="0.163 0.044 0" rpy="0 1.394 0.435"/><geometry><capsule radius="0.015" length="0.118"/></geometry><material name="pad"/></visual>
    <visual><origin xyz="0.215 0.069 0.011"/><geometry><sphere radius="0.025"/></geometry><material name="pad"/></visual>
    <collision><origin xyz="0.215 0.069 0.011"/><geometry><sphere radius="0.025"/></geometry></collision>
    <visual><origin xyz="0.131 0.013 0.023" rpy="0 0.596 -0.334"/><geometry><capsule radius="0.015" length="0.080"/></geometry><material name="pad"/></visual>
    <visual><origin xyz="0.153 0.005 0.057"/><geometry><sphere radius="0.025"/></geometry><material name="pad"/></visual>
    <collision><origin xyz="0.153 0.005 0.057"/><geometry><sphere radius="0.025"/></geometry></collision>
  </link>
</robot>
