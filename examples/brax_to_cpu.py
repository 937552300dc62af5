"""Take a checkpoint that Brax or MuJoCo Playground saved on a GPU to a CPU.

python examples/brax_to_cpu.py logs/Go1JoystickFlatTerrain/checkpoints
python examples/brax_to_cpu.py logs/CartpoleBalance/checkpoints --env playground:CartpoleBalance

The first form needs neither Brax nor the environment. With --env, the policy is also scored and filmed.
"""

import argparse

import numpy as np

import longrein

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint")
parser.add_argument("--env")
args = parser.parse_args()

longrein.export(args.checkpoint, "policy.safetensors", env=args.env)

policy = longrein.load_policy("policy.safetensors")  # From here on, NumPy and safetensors are enough.
observation = {part.name: np.zeros(part.shape) for part in policy.inputs}
print("The action for an observation of zeros:", policy.act(observation))

if args.env:
    result = longrein.evaluate("policy.safetensors", "eval", episodes=1, videos=1)
    print(f"Return {result.return_mean:,.0f}. Video: {result.videos[0]}")
