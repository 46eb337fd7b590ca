"""The OpenCL back end: generated OpenCL C 1.2, and the devices and memory that it runs on."""
