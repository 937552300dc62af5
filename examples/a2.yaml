# Unitree's A2, from unitreerobotics/unitree_mujoco.
env: longrein.robots:Walk
env_kwargs:
  model: a2.xml
  pose: {".*thigh.*": 0.8, ".*calf.*": -1.6}
  kp: {".*": 100, ".*calf.*": 150}
  kd: {".*": 3, ".*calf.*": 4}
