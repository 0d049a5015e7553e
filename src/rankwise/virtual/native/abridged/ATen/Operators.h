// autocast_mode.h includes this for macros that the device does not expand.
