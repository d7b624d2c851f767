// The families of ops, in the order in which they are registered. Each is one folder, which defines
// the function Register<Family>(Registry&). host/registry.h includes this list.
GLUFUSE_FAMILY(Activation)
GLUFUSE_FAMILY(Projection)
GLUFUSE_FAMILY(Attention)
GLUFUSE_FAMILY(Conv)
GLUFUSE_FAMILY(Experts)
GLUFUSE_FAMILY(LinearAttention)
GLUFUSE_FAMILY(Norm)
GLUFUSE_FAMILY(Reductions)
GLUFUSE_FAMILY(Legacy)
