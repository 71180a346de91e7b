from epsim.libraries.gpu_support import GpuSupport

GPU_SUPPORT = GpuSupport()
