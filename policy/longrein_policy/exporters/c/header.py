"""Generate the C header, which declares the functions and describes the observation and the robot."""

import math
from collections.abc import Sequence

from longrein_policy.exporters.c.literals import block, identifier, number, string
from longrein_policy.file import version_of
from longrein_policy.policy import Policy
from longrein_policy.robot import Actuator, Part, observation_parts

MARK = "A policy exported by Longrein"


def header_text(policy: Policy, prefix: str) -> str:
    macro, version = prefix.upper(), version_of(policy)
    period = f"#define {macro}_CONTROL_PERIOD {number(policy.control_period or math.nan)}"
    actuators, held = (policy.robot.actuators, policy.robot.held) if policy.robot else ((), ())
    return f"""\
/* {MARK}{f", for {string(policy.env)}" if policy.env else ""}.
   C99, with no heap and no library but libm. Export it again rather than edit it. */
#ifndef {macro}_H_{version}
#define {macro}_H_{version}

#include <math.h>

#ifdef __cplusplus
extern "C" {{
#endif

#define {macro}_VERSION "{version}"
#define {macro}_INPUTS {sum(spec.size for spec in policy.inputs)} /* Floats: the raw inputs side by side. */
#define {macro}_ACTIONS {math.prod(policy.head.shape)}
{period} /* Seconds between steps; NAN if unknown. */

enum {{
    {macro}_OK,
    {macro}_BAD_OBSERVATION, /* NaN, infinity, or a discrete input outside its categories. */
    {macro}_OVERFLOW, /* The observation is so large that the network overflows. */
    {macro}_WRONG_ACTION /* From the self-test only. */
}};

/* What the policy remembers within an episode. Threads that each have their own may step at once. */
typedef struct {{
{block(_state_members(policy))}
}} {prefix}_state;

/* Call it before an episode's first step. */
void {prefix}_reset({prefix}_state *state);

/* Takes one raw observation, and gives the action as the environment took it. The normaliser and any history are
   inside. Returns 0, or an error that leaves the state and the action as they were. */
int {prefix}_step({prefix}_state *state, const float *observation, float *action);

/* Replays observations whose actions are known from training. Returns 0 if this build on this machine gives them. */
int {prefix}_self_test(void);

{_observation(observation_parts(policy.inputs, policy.robot), prefix)}
{_actuators(actuators, prefix) if actuators else ""}{_held(held, prefix) if actuators and held else ""}
#ifdef __cplusplus
}}
#endif

#endif
"""


def _state_members(policy: Policy) -> list[str]:
    members = [f"float hidden[{policy.hidden_size}];"] if policy.is_recurrent else []
    if policy.history > 1:
        size = (policy.history - 1) * policy.feature_width
        members += [
            f"float earlier[{size}]; /* The {policy.history - 1} observations before this one. */",
            "int has_begun;",
        ]
    return members or ["char unused;"]


def _observation(parts: Sequence[Part], prefix: str) -> str:
    lines, taken = ["/* Where each part of the observation lies. */"], set()
    for index, part in enumerate(parts):
        name = f"{prefix}_{identifier(part.name[:40]) or index}".upper()
        while name in taken:
            name += f"_{index}"
        taken.add(name)
        lines += [f"#define {name}_START {part.start} /* {string(part.name)} */", f"#define {name}_SIZE {part.size}"]
        if part.scale:
            scales = ", ".join(map(number, part.scale))
            lines.append(f"#define {name}_SCALE {{{scales}}} /* Multiply the measurements by these. */")
        if part.offset:
            offsets = ", ".join(map(number, part.offset))
            lines.append(f"#define {name}_OFFSET {{{offsets}}} /* Subtract these, before any scale. */")
    return "\n".join(lines)


def _actuators(actuators: Sequence[Actuator], prefix: str) -> str:
    macro = prefix.upper()
    return f"""
/* How a joint's force follows from its target. It is then clipped to force_min..force_limit. */
typedef enum {{
    {macro}_POSITION, /* stiffness * (target - position) - damping * velocity */
    {macro}_VELOCITY, /* damping * (target - velocity) */
    {macro}_FORCE /* The target is the force. */
}} {prefix}_control;

/* In SI units at the joint. What is unknown is NAN, "" or -1, and a limit that is unknown or absent is INFINITY. */
typedef struct {{
    const char *joint;
    {prefix}_control control;
    float scale, offset, target_min, target_max;
    float stiffness, damping, force_limit;
    float joint_damping; /* The simulated joint's own, which in many models stands in for the motor's. */
    float default_position;
    int motor_id; /* The joint's number in the maker's interface. */
    float force_min; /* Usually -force_limit. */
}} {prefix}_actuator;

/* What each element of the action drives. */
static const {prefix}_actuator {prefix}_actuators[{macro}_ACTIONS] = {{
{block(_actuator_row(actuator, macro) for actuator in actuators)}
}};

/* The joint's target for its element of the action. */
static inline float {prefix}_target(const {prefix}_actuator *actuator, float action) {{
    return fminf(fmaxf(actuator->offset + actuator->scale * action, actuator->target_min), actuator->target_max);
}}
"""


def _held(held: Sequence[Actuator], prefix: str) -> str:
    macro = prefix.upper()
    return f"""
/* The joints that no action drives. The target of each is its offset. */
#define {macro}_HELD {len(held)}
static const {prefix}_actuator {prefix}_held[{macro}_HELD] = {{
{block(_actuator_row(actuator, macro) for actuator in held)}
}};
"""


def _actuator_row(actuator: Actuator, macro: str) -> str:
    values = (
        actuator.scale,
        actuator.offset,
        *actuator.target_range,
        actuator.stiffness,
        actuator.damping,
        actuator.force_range[1],
        actuator.joint_damping,
        actuator.default_position,
    )
    numbers = ", ".join(number(math.nan if value is None else value) for value in values)
    motor_id = -1 if actuator.motor_id is None else actuator.motor_id
    joint, force_min = string(actuator.joint or ""), number(actuator.force_range[0])
    return f"{{{joint}, {macro}_{actuator.control.upper()}, {numbers}, {motor_id}, {force_min}}},"
