"""From a robot's file to a description that either engine can build."""
