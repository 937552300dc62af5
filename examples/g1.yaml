# Unitree's G1 with 29 joints, from mujocolab/mjlab. The policy drives the legs, and stiff servos hold the rest.
env: longrein.robots:Walk
steps: 6.5e6
env_kwargs:
  model: g1.xml
  pose: {".*hip_pitch.*": -0.2, ".*knee.*": 0.42, ".*ankle_pitch.*": -0.22, ".*shoulder_pitch.*": 0.35,
         left_shoulder_roll.*: 0.25, right_shoulder_roll.*: -0.25, ".*elbow.*": 0.87}
  kp: {".*": 40, ".*(hip_roll|knee).*": 99, ".*ankle.*": 28.5, waist.*: 300}
  kd: {".*": 2.6, ".*(hip_roll|knee).*": 6.3, ".*(ankle|wrist).*": 1.8, waist.*: 6}
  # The model lacks these two.
  armature: {".*": 0.004, ".*(hip|waist_yaw).*": 0.01, ".*(hip_roll|knee).*": 0.025, ".*(ankle|waist_[rp]).*": 0.007}
  max_torque: {".*": 25, ".*(hip|waist_yaw).*": 88, ".*(hip_roll|knee).*": 139, ".*(ankle|waist_[rp]).*": 50,
               ".*wrist_[py].*": 5}
