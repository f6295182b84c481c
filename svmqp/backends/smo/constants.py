"""SMO's constants. Costs are estimates in nanoseconds and are never measured, so every run takes the same steps."""

# Working sets

MIN_WORKING_SET = 64
"""Fewer variables would not repay the update of every residual that follows."""
DEFAULT_WORKING_SET = 768
"""Its float32 block about fills a core's private cache."""
MAX_WORKING_SET = 2046
"""Its block still fits the shared cache. Larger blocks are used only once the face is identified."""
MIN_SIZE_PER_ROOT = 4
"""A working set has at least this multiple of √n variables, so that its block costs as much as a few columns."""
MAX_SIZE_PER_ROOT = 10
"""It may grow to this multiple. Free variables move in every iteration, so long columns call for fewer iterations."""
SIZE_PER_MOVED = 3
"""A working set of this multiple of the variables that last moved holds nearly all that will move next."""
MAX_BLOCK_SIZE = 8192
"""The limit on a block for pair steps, whose indices are packed into the low bits of their scores."""
REDUCTION = 0.1
"""The factor by which a subproblem's violation is reduced. Later changes outside the working set would undo more."""
FACE_REDUCTION = 2e-3
"""`REDUCTION` for a working set that holds every free variable."""
MIN_REDUCTION = 1e-4
"""`REDUCTION` for a working set that holds every variable. It is limited by float32."""
BLOCK_COST_IN_STEPS = 2
"""Pair steps for each variable that cost as much as preparing their block. So many are spent to save an iteration."""
MAX_STEPS_PER_VARIABLE = 8
"""Pair steps in one outer iteration, so that slow convergence is detected."""
MAX_ITERATION_COST = 1.5e8
"""The cost between two checks of the time limit."""
MIN_COST_PER_FACE_ENTRY = 3
"""A face of m free variables costs at least this multiple of m² to solve."""
MAX_COMPILED_COST = 8e8
"""The cost of one problem in a batch, during which Ctrl-C must wait. A costlier problem is solved individually."""

# The active-set method

MAX_FACE_SIZE = 5000
"""The largest order of the matrix that the active-set method factors."""
MAX_COMPILED_FACE_SIZE = 2000
"""The same in a batch."""
MAX_ENTERING_PER_SIDE = 128
"""The violators on each side that one outer iteration may add to the face."""
FREE_PER_ENTERING = 40
"""A step on a large face is costly and its violators seldom interact, so one enters for so many free variables."""
STAGE_REDUCTION = 4
"""A stage ends when the gap has fallen by this factor."""
MAX_STEADY_GAP = 1e-2
"""Below this gap, the cost of one stage predicts that of the remaining stages."""
MIN_CANCELLATION_FOR_FEATURES = 1e5
"""A linear problem's face is factored from X, not K, where the terms of Kβ exceed the residuals by this factor."""
FEW_FEATURES = 80
"""X is factored anew at every step, so with more features than this K is used for as long as it has any precision."""
TOTAL_CANCELLATION = 1e12
"""The factor at which K has none."""
MAX_FACE_FEATURES = 1000

# Large faces

LARGE_FACE = 1000
"""From this many free variables, a working set no longer holds all of them and as many violators."""
MAX_VIOLATOR_FRACTION = 0.15
"""The face counts as identified once the violators outside it are under this fraction of its size."""
MAX_STEPS_PER_DIGIT = 3.5
"""Pair steps for each variable and each tenfold reduction of the violation, above which factoring is faster."""
MAX_STAGE_COST_PER_FACE_ENTRY = 8
"""If one stage costs this multiple of m², a face of m variables is factored even before it is identified."""
MIN_ITERATIVE_FACE = 6000
"""From this many free variables, a factor costs more than the few hundred products of conjugate gradients."""
ITERATIVE_COST_PER_FACE_ENTRY = 4
"""On a face of m variables, the preconditioner and the few products of an easy case cost this multiple of m²."""
MAX_ITERATIVE_VIOLATOR_FRACTION = 0.04
"""`MAX_VIOLATOR_FRACTION` for conjugate gradients, which every pivot restarts."""
CHECKPOINT_REDUCTION = 0.2
"""Their step is checked against the bounds whenever the slopes have fallen by this factor."""
MAX_PRODUCTS = 400
"""Their products in one outer iteration. After so many, pivoting only restores the bounds."""
MAX_BLOCK_GROWTH = 1.15
"""A block's order over the number of variables that need it. Fixing the others soon costs more than a new block."""
MAX_PIVOTS = 24
"""In one outer iteration. Block pivoting usually needs fewer than ten, but it can cycle."""
MAX_NEWLY_FIXED_FRACTION = 0.3
"""An iteration fails if its pivots fix more of the block, since damping and factoring again is then cheaper."""
MAX_DAMPED_STEP = 8
"""The first damping lets the maximal violation move a free variable by this multiple of their mean magnitude."""
MAX_PIVOTING_REDUCTION = 1 / 3
"""If neither the gap nor the violation falls by this factor, less damping repays a new factorisation."""
DAMPING_FACTOR = 16
"""A larger change of the damping would save factorisations, but take many more pivots."""
MAX_PIVOTING_FAILURES = 4
"""Each costs a factorisation, so pivoting is given up after so many."""
MAX_MERGED_NORM_FRACTION = 0.8
"""Cancelling variables are not merged above this fraction of the limit on Σ |coef|, which would soon be exceeded."""
MIN_MERGED_SUPPORT_FRACTION = 0.6
"""Nor below this fraction of support vectors, since a tube of width zero makes nearly every row one."""

# Kernel matrices near the identity

MAX_OFF_DIAGONAL_MASS = 2.0
"""Below this mean of Σ K[i, j]² over j ≠ i, K is near the identity. It is raised for costly kernel values."""
NEAR_IDENTITY_REDUCTION = 0.02
"""`REDUCTION` for such a K, where variables outside the working set undo little."""
MIN_CONSECUTIVE_GRADIENT_STEPS = 3
"""The first has no previous step to be conjugate to."""
MAX_CONSECUTIVE_GRADIENT_STEPS = 25
"""After so many, pair steps are tried again."""
MAX_GRADIENT_STEPS = 150
"""They cost about as much as a block of the whole face, which is then the safer method if it fits."""

# Termination

MAX_STALLED_ITERATIONS = 30
"""The least number of outer iterations without progress after which a method has stalled."""
MAX_STALLED_PASSES = 3
"""Consecutive float64 passes without progress after which SMO stops."""
FLOAT32_TARGET_GAP = 1e-5
"""The gap at which a float32 search first recomputes its residuals in float64."""
MAX_RELATIVE_ROUNDING = 0.01
"""The rounding error of the residuals, relative to their scale, at which steps become meaningless."""

# Subsamples under a time limit

MIN_SUBSAMPLE_ROWS = 1500
SUBSAMPLE_GROWTH = 4
"""The ratio of successive subsamples' sizes. All of them together then cost a small fraction of the full solve."""
SUBSAMPLE_GAP = 1e-2
"""A subsample's model predicts about as well at this gap as at its optimum."""
AMPLE_KERNEL_PASSES = 20
"""Most solves compute K fewer times than this, so a time limit that allows as many needs no early model."""

# Shrinking

MAX_SHRUNK_FRACTION = 0.85
"""Shrinking copies the variables and the cache, so it waits until at most this fraction of them would remain."""
MIN_ACTIVE = 256
"""Shrinking stops at this many active variables."""
MIN_ACTIVE_FOR_ACTIVE_SET = 5000
"""The same for the active-set method, which moves w so far that more variables can become violators."""
SHRINKING_SLACK = 0.2
"""A variable stays active if it is within this fraction of the maximal violation from violating."""
