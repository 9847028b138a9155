"""`--emulate blackwell`: kernels are compiled for sm_100a, and their PTX is rewritten and assembled for Hopper.

Nothing else imports this package unless that flag, or `samebits prepare`, asks for it.

In the parent, `launch` makes the worker's environment, and `libraries` are built. In the worker, `worker` installs
the hooks: `gates` tells callers that the GPU is a Blackwell, and `toolkit` and `runtime_compiler` send what they
compile through `ptx`. `session` then listens, by the `journal`, to what each call's kernels announce.
"""

NAME = "blackwell"
