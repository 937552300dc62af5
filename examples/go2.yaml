# Unitree's Go2, from unitreerobotics/unitree_mujoco. The pose is the model's first keyframe.
env: longrein.robots:Walk
env_kwargs:
  model: go2.xml
  kp: 30
  kd: 0.7
