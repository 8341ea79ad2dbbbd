from offload.backends.selftest.run import KernelNeeds as KernelNeeds
