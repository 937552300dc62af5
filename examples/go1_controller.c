/* A controller for the Go1, with a Go1Walk policy compiled in. Plain MuJoCo stands in for the robot.

   It takes the joints, gains, targets and the observation's layout from policy.h. To build it, see docs/on-a-robot.md.
   Usage: go1_controller SCENE.xml FORWARD SIDEWAYS YAW     (m/s, m/s, rad/s) */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <mujoco/mujoco.h>

#include "policy.h"

#define SECONDS 10.0
#define STRIDE_HZ 2.5 /* The frequency of Go1Walk's gait clock. */

/* Where each of the policy's joints is among the robot's. */
static int angle_at[POLICY_ACTIONS], speed_at[POLICY_ACTIONS];

static void stop(const char *why, const char *detail) {
    fprintf(stderr, "%s%s\n", why, detail);
    exit(1);
}

static void connect_joints(mjModel *model, mjData *data) {
    model->opt.disableflags |= mjDSBL_ACTUATION; /* This program closes the motors' loops itself. */
    for (int i = 0; i < POLICY_ACTIONS; i++) {
        const policy_actuator *actuator = &policy_actuators[i];
        const int joint = mj_name2id(model, mjOBJ_JOINT, actuator->joint);
        if (joint < 0) stop("The model lacks the joint ", actuator->joint);
        angle_at[i] = model->jnt_qposadr[joint];
        speed_at[i] = model->jnt_dofadr[joint];
        /* Menagerie's joints hold the damping of its own controller. */
        model->dof_damping[speed_at[i]] = (mjtNum)actuator->joint_damping;
        data->qpos[angle_at[i]] = (mjtNum)policy_target(actuator, 0);
    }
    data->qpos[2] = 0.32; /* Just above the floor. */
}

static void to_trunk_frame(mjtNum local[3], const mjtNum world[3], const mjData *data) {
    mjtNum inverse[4];
    mju_negQuat(inverse, data->qpos + 3);
    mju_rotVecQuat(local, world, inverse);
}

/* On the robot, these come from the IMU, the joystick and the encoders. */
static void observe(float *observation, const mjData *data, const float *command, const float *last_action) {
    const mjtNum down[3] = {0, 0, -1}, phase = 2 * mjPI * STRIDE_HZ * data->time;
    const int is_moving = command[0] != 0 || command[1] != 0 || command[2] != 0;
    mjtNum gravity[3];
    to_trunk_frame(gravity, down, data);
    for (int i = 0; i < 3; i++) {
        observation[POLICY_GYRO_START + i] = (float)data->qvel[3 + i];
        observation[POLICY_GRAVITY_START + i] = (float)gravity[i];
        observation[POLICY_COMMAND_START + i] = command[i];
    }
    observation[POLICY_CLOCK_START] = is_moving ? (float)sin(phase) : 0;
    observation[POLICY_CLOCK_START + 1] = is_moving ? (float)cos(phase) : 0;
    for (int i = 0; i < POLICY_ACTIONS; i++) {
        observation[POLICY_JOINT_ANGLES_START + i] = (float)data->qpos[angle_at[i]];
        observation[POLICY_JOINT_SPEEDS_START + i] = (float)data->qvel[speed_at[i]];
        observation[POLICY_LAST_ACTION_START + i] = last_action[i];
    }
}

/* On the robot, each motor does this, once it is sent the target, the stiffness and the damping. */
static void drive_motors(mjData *data, const float *action) {
    for (int i = 0; i < POLICY_ACTIONS; i++) {
        const policy_actuator *actuator = &policy_actuators[i];
        const float error = policy_target(actuator, action[i]) - (float)data->qpos[angle_at[i]];
        const float torque = actuator->stiffness * error - actuator->damping * (float)data->qvel[speed_at[i]];
        data->qfrc_applied[speed_at[i]] = (mjtNum)fminf(fmaxf(torque, actuator->force_min), actuator->force_limit);
    }
}

int main(int count, char **words) {
    float command[3], observation[POLICY_INPUTS] = {0}, action[POLICY_ACTIONS] = {0};
    char error[1000], *rest;
    if (count != 5) stop("Usage: go1_controller SCENE.xml FORWARD SIDEWAYS YAW", "");
    for (int i = 0; i < 3; i++) {
        command[i] = strtof(words[2 + i], &rest);
        if (*rest) stop("This is not a number: ", words[2 + i]);
    }
    if (policy_self_test()) stop("This build does not give the policy's actions.", "");
    mjModel *model = mj_loadXML(words[1], NULL, error, sizeof error);
    if (!model) stop("MuJoCo cannot load the scene. ", error);
    mjData *data = mj_makeData(model);
    connect_joints(model, data);

    const long substeps = lround((double)POLICY_CONTROL_PERIOD / model->opt.timestep);
    const long steps = lround(SECONDS / (double)POLICY_CONTROL_PERIOD);
    mjtNum velocity[3], sums[3] = {0};
    policy_state state;
    policy_reset(&state);
    for (long step = 0; step < steps; step++) {
        observe(observation, data, command, action);
        if (policy_step(&state, observation, action)) stop("The policy refused an observation.", "");
        for (long substep = 0; substep < substeps; substep++) {
            drive_motors(data, action);
            mj_step(model, data);
        }
        if (data->qpos[2] < 0.17) stop("The robot fell.", "");
        to_trunk_frame(velocity, data->qvel, data);
        velocity[2] = data->qvel[5];
        mju_addTo3(sums, velocity);
    }
    mju_scl3(velocity, sums, 1.0 / (double)steps);
    printf("Over %g s: %.2f m/s forward, %.2f m/s sideways, %.2f rad/s of yaw\n", SECONDS, velocity[0], velocity[1],
           velocity[2]);
    mj_deleteData(data);
    mj_deleteModel(model);
    return 0;
}
