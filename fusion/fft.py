"""The array API standard's extension for Fourier transforms."""

from fusion._operator import Creator, numpy_operator, respelled
from fusion._ops import standard

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

fft = numpy_operator("fft.fft")
fftfreq = respelled("fft.fftfreq", standard.fftfreq, Creator)
fftn = numpy_operator("fft.fftn")
fftshift = numpy_operator("fft.fftshift")
hfft = numpy_operator("fft.hfft")
ifft = numpy_operator("fft.ifft")
ifftn = numpy_operator("fft.ifftn")
ifftshift = numpy_operator("fft.ifftshift")
ihfft = numpy_operator("fft.ihfft")
irfft = numpy_operator("fft.irfft")
irfftn = numpy_operator("fft.irfftn")
rfft = numpy_operator("fft.rfft")
rfftfreq = respelled("fft.rfftfreq", standard.rfftfreq, Creator)
rfftn = numpy_operator("fft.rfftn")
