"""Host code: any library's array, its strides, and the device, stream and allocator of a call."""
