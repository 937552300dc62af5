// Runs a policy folder with Unitree's own headers. MuJoCo stands for the robot, and its actuator N is motor N.
// Usage: PROGRAM FOLDER MODEL.mjb STEPS FORWARD SIDEWAYS YAW
// For each control step it writes doubles to stdout: qpos, qvel, the policy's action, and the targets by motor.
#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <map>
#include <mujoco/mujoco.h>

#include "isaaclab/envs/mdp/actions/joint_actions.h"
#include "isaaclab/envs/mdp/observations/observations.h"
#include "unitree_articulation.h"

// The part of the SDK's state message that the controller reads.
struct Imu {
    std::array<float, 3> turning;
    std::array<float, 4> attitude;
    auto &gyroscope() { return turning; }
    auto &quaternion() { return attitude; }
};

struct Motor {
    float angle, speed;
    float q() { return angle; }
    float dq() { return speed; }
};

struct LowState {
    struct {
        Imu imu;
        std::array<Motor, 35> motors;
        auto &imu_state() { return imu; }
        auto &motor_state() { return motors; }
    } msg_{};
    std::mutex mutex_;
    unitree::common::UnitreeJoystick joystick{};
};

static void measure(const mjModel *model, const mjData *data, LowState &state) {
    std::copy_n(data->qpos + 3, 4, state.msg_.imu.attitude.begin());
    std::copy_n(data->qvel + 3, 3, state.msg_.imu.turning.begin());
    for (int motor = 0; motor < model->nu; motor++) {
        const int joint = model->actuator_trnid[2 * motor];
        state.msg_.motors[motor] = {(float)data->qpos[model->jnt_qposadr[joint]], (float)data->qvel[model->jnt_dofadr[joint]]};
    }
}

int main(int, char **argv) {
    const std::string folder = argv[1];
    const mjModel *model = mj_loadModel(argv[2], nullptr);
    mjData *data = mj_makeData(model);
    mj_resetDataKeyframe(model, data, model->nkey - 1);
    const auto state = std::make_shared<LowState>();
    measure(model, data, *state);

    isaaclab::ManagerBasedRLEnv env(YAML::LoadFile(folder + "/params/deploy.yaml"),
                                    std::make_shared<unitree::BaseArticulation<std::shared_ptr<LowState>>>(state));
    env.alg = std::make_unique<isaaclab::OrtRunner>(folder + "/exported/policy.onnx");
    const auto &robot = env.robot->data;
    auto &sticks = state->joystick;
    sticks.ly.smooth = sticks.lx.smooth = sticks.rx.smooth = 1;
    sticks.ly(std::stof(argv[4]));
    sticks.lx(-std::stof(argv[5]));
    sticks.rx(-std::stof(argv[6]));
    env.reset();

    for (int step = 0; step < std::stoi(argv[3]); step++) {
        env.step();
        std::vector<double> targets(model->nu), row(data->qpos, data->qpos + model->nq);
        const auto action = env.action_manager->action(), processed = env.action_manager->processed_actions();
        for (size_t i = 0; i < robot.joint_ids_map.size(); i++) targets.at((size_t)robot.joint_ids_map[i]) = processed.at(i);
        row.insert(row.end(), data->qvel, data->qvel + model->nv);
        row.insert(row.end(), action.begin(), action.end());
        row.insert(row.end(), targets.begin(), targets.end());
        fwrite(row.data(), sizeof(double), row.size(), stdout);

        for (long left = std::lround(env.step_dt / model->opt.timestep); left > 0; left--) {
            for (int motor = 0; motor < model->nu; motor++) {
                const Motor now = state->msg_.motors[motor];
                data->ctrl[motor] = robot.joint_stiffness.at(motor) * (targets[motor] - now.angle) - robot.joint_damping.at(motor) * now.speed;
            }
            mj_step(model, data);
            measure(model, data, *state);
        }
    }
}
