"""VM placement: the coordinator and the resource manager of the dissertation's control loop, and libvirt access."""
