// In a chain of kernels, each starts while the one before it ends. Until `await_inputs`, it may read only constants.
// Outside a chain these do nothing.
#pragma once
#include "numbers.cuh"

DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
DEVICE void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
