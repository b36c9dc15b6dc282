"""Has upstream's parser read its standard input, and prints the generic form.

It is a script for whichever Python has mlir-python-bindings, and so imports nothing of Tensmith.
"""

import sys

if __name__ == "__main__":
    sys.path.pop(0)  # this folder, so that nothing in it shadows a package
    from mlir.ir import Context, MLIRError, Module

    with Context() as context:
        context.allow_unregistered_dialects = True
        try:
            module = Module.parse(sys.stdin.buffer.read())
        except MLIRError as error:
            sys.exit(str(error))
        options = {"print_generic_op_form": True, "enable_debug_info": True, "binary": True}
        sys.stdout.buffer.write(module.operation.get_asm(**options))
