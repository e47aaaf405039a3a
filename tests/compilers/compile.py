"""Compiles kernels as `cupy.RawModule` does, where there is no driver.

It is run by the Python of an environment that has CuPy and one NVRTC. It reads a JSON list of
[code, options, instance, architecture], and prints NVRTC's version and each one's error, or "".
"""

import json
import sys
from unittest import mock

import cupy
from cupy._core import raw
from cupy.cuda import compiler

# Without the wrappers that remember their answers for each device, since there is none.
_build_module = raw._get_raw_module.__wrapped__
_architecture_option = compiler._get_arch_for_options_for_nvrtc.__wrapped__


class Compiled(Exception):
    """Stops CuPy where it would load the binary on a card."""


def compile_for(architecture, code, options, instance):
    # These are all that needs a driver. Every option that reaches NVRTC is CuPy's own or ours.
    module = mock.Mock(**{"load.side_effect": Compiled, "mapping": {instance: instance}})
    with (
        mock.patch.object(compiler, "_get_arch", return_value=architecture),
        mock.patch.object(compiler, "function", mock.Mock(Module=lambda: module)),
        mock.patch.object(compiler, "_get_arch_for_options_for_nvrtc", _architecture_option),
    ):
        try:
            _build_module(
                code, None, tuple(options), "nvrtc", False, False, False, (instance,), None
            )
        except Compiled:
            return ""
        except compiler.CompileException as error:
            return str(error)[:2000]
    raise AssertionError("CuPy loaded no binary.")


if __name__ == "__main__":
    errors = [compile_for(job[3], *job[:3]) for job in json.load(sys.stdin)]
    print(json.dumps({"nvrtc": cupy.cuda.nvrtc.getVersion(), "errors": errors}))
