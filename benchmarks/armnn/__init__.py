"""Real captures from Arm NN 23.08's CpuAcc and GpuAcc, made on a PC. docs/armnn-on-a-pc.md has the steps."""
