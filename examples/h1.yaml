# Unitree's H1, from unitreerobotics/unitree_mujoco. The pose is the model's first keyframe.
env: longrein.robots:Walk
steps: 3e6
env_kwargs:
  model: h1.xml
  kp: {".*": 100, ".*hip.*": 150, ".*knee.*": 200, ".*ankle.*": 40, torso.*: 300}
  kd: {".*": 2, ".*(hip|knee).*": 4, torso.*: 6}
