"""A PyCUDA program that changes a photo on the GPU, and hands edge its own array.

python examples/pycuda_frames.py BUNDLE examples/cat.jpg "What animal is this?"
"""

import sys

# In the primary context, which edge uses too, the array is resized where it lies. In any other context,
# such as that of pycuda.autoinit, it goes through the host.
import pycuda.autoprimaryctx  # noqa: F401
from pycuda import gpuarray
from pycuda.elementwise import ElementwiseKernel

import edge
from edge.runtime import read_image

bundle, photo, question = sys.argv[1:]
brighten = ElementwiseKernel("unsigned char* level", "level[i] = min(level[i] + 20, 255)")

with edge.load(bundle, feed="nvidia", batch_size=1) as vqa:
    frame = gpuarray.to_gpu(read_image(photo))
    brighten(frame)  # edge waits for this kernel.
    print(vqa.answer(frame, question).text)
