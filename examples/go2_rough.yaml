# Unitree's Go2 on blocks, stairs and slopes, which it feels but does not see.
env: longrein.robots:Walk
steps: 6e6
env_kwargs:
  model: go2.xml
  kp: 30
  kd: 0.7
  terrain: rough
