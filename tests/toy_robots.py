"""Models of legged robots that Longrein has never seen, in the forms in which makers publish them."""

QUADRUPED_POSE = {".*_hip": 0.7, ".*_knee": -1.4}
BIPED_POSE = {".*_hip": -0.3, ".*_knee": 0.6, ".*_ankle": -0.3}


def quadruped(size=1.0, hips=((1, 1), (1, -1), (-1, 1), (-1, -1))):
    """Give an MJCF file in degrees, with geared motors, a scene, a keyframe, and right roll joints that turn back."""
    legs = "".join(
        f"""<body pos="{0.2 * x * size} {0.1 * y * size} 0">
          <joint name="{leg}_roll" axis="{y} 0 0" range="-50 50"/><joint name="{leg}_hip" axis="0 1 0"/>
          <geom type="capsule" size="{0.02 * size}" fromto="0 0 0 0 0 {-0.2 * size}"/>
          <body pos="0 0 {-0.2 * size}">
            <joint name="{leg}_knee" axis="0 1 0" range="-160 -20"/>
            <geom type="capsule" size="{0.01 * size}" fromto="0 0 0 0 0 {-0.17 * size}"/>
            <body name="{leg}_toe" pos="0 0 {-0.2 * size}"><geom size="{0.02 * size}"/></body>
          </body>
        </body>"""
        for leg, (x, y) in zip("abcdef", hips, strict=False)
    )
    motors = "".join(
        f'<motor joint="{leg}_{part}" gear="{10 * size**4}" ctrlrange="-3 3"/>'
        for part in ("knee", "hip", "roll")
        for leg in "abcdef"[: len(hips)]
    )
    return f"""<mujoco><default><joint armature="{0.01 * size**5}"/></default><worldbody>
      <geom type="plane" size="0 0 1" pos="0 0 0.1"/>
      <body name="ball" pos="1 0 1"><freejoint/><geom size="0.1"/></body>
      <body name="chassis" pos="2 3 1" euler="0 0 90">
        <freejoint/><geom type="box" size="{0.2 * size} {0.08 * size} {0.05 * size}"/>{legs}
      </body></worldbody><actuator>{motors}</actuator>
      <keyframe><key qpos="1 0 1 1 0 0 0 0 0 1 1 0 0 0 {"0 0.7 -1.4 " * len(hips)}"/></keyframe></mujoco>"""


def biped(right_shin=0.3):
    """Give a URDF file, which has no floor, no actuators, no free joint, and meshes that MuJoCo cannot read."""

    def link(name, mass, size, centre, parent=None, axis="0 1 0", at="0 0 0"):
        origin, inertia = f'<origin xyz="{centre}"/>', 0.01 * mass
        text = f"""<link name="{name}_link"><collision>{origin}<geometry><box size="{size}"/></geometry></collision>
          <visual><geometry><mesh filename="package://maker/{name}.dae"/></geometry></visual>
          <inertial>{origin}<mass value="{mass}"/>
          <inertia ixx="{inertia}" iyy="{inertia}" izz="{inertia}" ixy="0" ixz="0" iyz="0"/></inertial></link>"""
        joint = f"""<joint name="{name}" type="revolute"><parent link="{parent}_link"/><child link="{name}_link"/>
          <origin xyz="{at}"/><axis xyz="{axis}"/><limit lower="-1.5" upper="2" effort="80" velocity="20"/></joint>"""
        return text + joint * bool(parent)

    parts = [link("pelvis", 4, ".1 .1 .1", "0 0 0"), link("waist", 8, ".1 .2 .3", "0 0 .2", "pelvis", at="0 0 .05")]
    parts.append(link("neck", 0.5, ".1 .1 .1", "0 0 .05", "waist", at="0 0 .36"))
    for side, y, shin in (("left", 0.1, 0.3), ("right", -0.1, right_shin)):
        parts += [
            link(f"{side}_roll", 1, ".04 .04 .04", "0 0 0", "pelvis", "1 0 0", f"0 {y} -.05"),
            link(f"{side}_hip", 2, ".05 .05 .2", "0 0 -.15", f"{side}_roll"),
            link(f"{side}_knee", 1.5, ".04 .04 .2", "0 0 -.15", f"{side}_hip", at="0 0 -.3"),
            link(f"{side}_ankle", 0.5, ".24 .08 .02", "0 0 -.03", f"{side}_knee", at=f"0 0 {-shin}"),
        ]
    return f'<robot name="biped">{"".join(parts)}</robot>'


def with_fixed(urdf, links, *pairs, origin=""):
    """Add links to a URDF, and a fixed joint for each pair of a parent and its child."""
    joint = '<joint name="{1}_fixed" type="fixed"><parent link="{0}"/><child link="{1}"/><origin {2}/></joint>'
    return urdf.replace("</robot>", f"{links}{''.join(joint.format(*pair, origin) for pair in pairs)}</robot>")
