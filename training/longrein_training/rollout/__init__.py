"""Running a policy in environments: rollouts, their minibatches, and episode statistics."""
