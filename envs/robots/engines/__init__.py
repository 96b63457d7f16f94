"""PyBullet and MuJoCo behind one interface."""
