"""When a loop becomes machine code, and when threads share it. Costs are in cycles."""

# A native call takes about 4 µs, in which Python gets through this many operations on numbers.
LEAST_OPERATIONS = 100
OPERATION_TIME = 60  # nanoseconds of one of those
# In nanoseconds: such a call, what Python takes for one cycle of machine code, and the copy of one element.
CALL_TIME, GAIN_PER_CYCLE, COPY_TIME = 4000, 10, 1
OPERATIONS_PER_DRAW = 5
LONG_STATE_TIME = 60_000  # in which NumPy copies the state of a Mersenne Twister
KERNEL_GAIN = 1e6  # of a nest on a device, so that a loop around it goes on
COPIED_PER_OPERATION = 16  # elements, which take a quarter of the time of one of Python's operations
LIST_TO_ARRAY = 50  # a list's item takes this many times as long to copy
# From this many elements or cycles on, a kernel, which all cores share, saves the 3 µs that a region adds.
LARGE_ARRAY = 1 << 15
LARGE_ON_ONE_CORE = 1 << 20  # the most that a reduction grows to
LARGE_ON_DEVICE = 1 << 12
MOST_IN_PRODUCT = 1 << 15  # multiplications in a product of two matrices, beyond which the tiled kernel wins
# Threads began to win at about 3 µs of work. The bound on a cost is often a few times too high.
LEAST_SHARED = 40_000
# The elements of a round in one strip of columns: a run that the processor reads ahead, or else as many cache lines of
# each array as stay in the first cache.
STRIP, STRIDED_STRIP, NARROW_STRIP, FEWEST_STRIPS = 1024, 32, 16, 4
LEAST_IN_STRIPS, LEAST_IN_STRIDED_STRIPS = 1024, 64  # elements of a round
MOST_REPEATED = 256  # rounds of inner loops, which each strip runs again
LEAST_IN_LANES = 11  # rounds
LEAST_ON_DEVICE = 400_000
UNKNOWN_ROUNDS = 16  # taken for a loop whose count depends on the data
LEAST_ITEMS = 512  # of a kernel
SHORT_AXIS = 4  # and shorter ones are unrolled
MOST_UNROLLED = 16  # items of a list or a tuple
MOST_CHOICES = 64  # items of a tuple that an index selects among
MOST_SIZE = 20_000  # values in a nest, which LLVM takes about a second for
