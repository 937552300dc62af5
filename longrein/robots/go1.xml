<!-- Unitree's Go1, in primitives. The masses, lengths and limits are those that Unitree Robotics publishes in
     go1_description (github.com/unitreerobotics/unitree_ros, BSD-3-Clause). Go1Walk sets the motors' gains. -->
<mujoco model="go1">
  <compiler angle="radian"/>
  <option timestep="0.01" integrator="implicitfast"/>

  <default>
    <joint axis="0 1 0" armature="0.01"/>
    <geom contype="0" conaffinity="0" rgba="0.72 0.74 0.78 1"/>
    <position forcerange="-23.7 23.7"/>
    <default class="hip">
      <joint axis="1 0 0" range="-0.863 0.863"/>
      <geom type="cylinder" size="0.044 0.025" zaxis="1 0 0" mass="0.68" rgba="0.2 0.21 0.24 1"/>
    </default>
    <default class="motor">
      <geom type="cylinder" size="0.046 0.022" zaxis="0 1 0"/>
    </default>
    <default class="thigh">
      <joint range="-0.686 4.501"/>
      <geom type="capsule" size="0.018" fromto="0 0 0 0 0 -0.213" contype="1"/>
    </default>
    <default class="calf">
      <joint range="-2.818 -0.888"/>
      <geom type="capsule" size="0.01" fromto="0 0 0 0 0 -0.2" mass="0.136" rgba="0.2 0.21 0.24 1"/>
      <position forcerange="-35.55 35.55"/>
    </default>
    <default class="foot">
      <geom type="sphere" size="0.023" pos="0 0 -0.213" mass="0.06" contype="1" priority="1" rgba="0.08 0.08 0.09 1"/>
    </default>
  </default>

  <visual>
    <headlight ambient="0.45 0.45 0.45" diffuse="0.35 0.35 0.35"/>
  </visual>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.7 0.8 0.9" rgb2="1 1 1" width="64" height="64"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.42 0.5 0.58" rgb2="0.55 0.62 0.69" width="64" height="64"/>
    <material name="tiles" texture="tiles" texrepeat="2 2" texuniform="true"/>
  </asset>

  <worldbody>
    <light dir="-0.3 0.3 -1" directional="true" diffuse="0.5 0.5 0.5"/>
    <geom name="floor" type="plane" size="0 0 1" conaffinity="1" material="tiles" rgba="1 1 1 1"/>
    <body name="trunk" pos="0 0 0.45">
      <freejoint/>
      <inertial pos="0.0223 0 0" mass="5.204" diaginertia="0.0168 0.063 0.0717"/>
      <camera name="track" mode="trackcom" pos="0.6 -1.05 0.25" xyaxes="0.87 0.5 0 -0.12 0.21 0.97"/>
      <geom type="box" size="0.16 0.085 0.055" contype="1"/>
      <geom type="box" size="0.24 0.03 0.05"/>
      <geom type="box" size="0.025 0.055 0.048" pos="0.25 0 0.005" rgba="0.9 0.45 0.1 1"/>
      <body name="FR_hip" pos="0.1881 -0.04675 0">
        <joint name="FR_hip_joint" class="hip"/>
        <geom class="hip"/>
        <body name="FR_thigh" pos="0 -0.08 0">
          <inertial pos="-0.003 0.019 -0.03" mass="1.009" diaginertia="0.0046 0.0048 0.0008"/>
          <joint name="FR_thigh_joint" class="thigh"/>
          <geom class="motor"/>
          <geom class="thigh"/>
          <body name="FR_calf" pos="0 0 -0.213">
            <joint name="FR_calf_joint" class="calf"/>
            <geom class="calf"/>
            <geom name="FR" class="foot"/>
          </body>
        </body>
      </body>
      <body name="FL_hip" pos="0.1881 0.04675 0">
        <joint name="FL_hip_joint" class="hip"/>
        <geom class="hip"/>
        <body name="FL_thigh" pos="0 0.08 0">
          <inertial pos="-0.003 -0.019 -0.03" mass="1.009" diaginertia="0.0046 0.0048 0.0008"/>
          <joint name="FL_thigh_joint" class="thigh"/>
          <geom class="motor"/>
          <geom class="thigh"/>
          <body name="FL_calf" pos="0 0 -0.213">
            <joint name="FL_calf_joint" class="calf"/>
            <geom class="calf"/>
            <geom name="FL" class="foot"/>
          </body>
        </body>
      </body>
      <body name="RR_hip" pos="-0.1881 -0.04675 0">
        <joint name="RR_hip_joint" class="hip"/>
        <geom class="hip"/>
        <body name="RR_thigh" pos="0 -0.08 0">
          <inertial pos="-0.003 0.019 -0.03" mass="1.009" diaginertia="0.0046 0.0048 0.0008"/>
          <joint name="RR_thigh_joint" class="thigh"/>
          <geom class="motor"/>
          <geom class="thigh"/>
          <body name="RR_calf" pos="0 0 -0.213">
            <joint name="RR_calf_joint" class="calf"/>
            <geom class="calf"/>
            <geom name="RR" class="foot"/>
          </body>
        </body>
      </body>
      <body name="RL_hip" pos="-0.1881 0.04675 0">
        <joint name="RL_hip_joint" class="hip"/>
        <geom class="hip"/>
        <body name="RL_thigh" pos="0 0.08 0">
          <inertial pos="-0.003 -0.019 -0.03" mass="1.009" diaginertia="0.0046 0.0048 0.0008"/>
          <joint name="RL_thigh_joint" class="thigh"/>
          <geom class="motor"/>
          <geom class="thigh"/>
          <body name="RL_calf" pos="0 0 -0.213">
            <joint name="RL_calf_joint" class="calf"/>
            <geom class="calf"/>
            <geom name="RL" class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position name="FR_hip" joint="FR_hip_joint" class="hip"/>
    <position name="FR_thigh" joint="FR_thigh_joint" class="thigh"/>
    <position name="FR_calf" joint="FR_calf_joint" class="calf"/>
    <position name="FL_hip" joint="FL_hip_joint" class="hip"/>
    <position name="FL_thigh" joint="FL_thigh_joint" class="thigh"/>
    <position name="FL_calf" joint="FL_calf_joint" class="calf"/>
    <position name="RR_hip" joint="RR_hip_joint" class="hip"/>
    <position name="RR_thigh" joint="RR_thigh_joint" class="thigh"/>
    <position name="RR_calf" joint="RR_calf_joint" class="calf"/>
    <position name="RL_hip" joint="RL_hip_joint" class="hip"/>
    <position name="RL_thigh" joint="RL_thigh_joint" class="thigh"/>
    <position name="RL_calf" joint="RL_calf_joint" class="calf"/>
  </actuator>
</mujoco>
