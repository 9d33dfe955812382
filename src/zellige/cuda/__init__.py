"""The NVIDIA backend: instruction selection, CUDA source, NVRTC and the driver."""
