# Unitree's Go2 is dropped in any pose, and stands up.
env: longrein.robots:GetUp
env_kwargs:
  model: go2.xml
  kp: 30
  kd: 0.7
