// The hooks are compiled as one unit, since nearly all of the time goes on libtorch's headers.
#include "attach.cpp"
#include "host.cpp"
#include "special.cpp"
