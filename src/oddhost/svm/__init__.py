"""Support vector machines on NumPy arrays: one solver for SVDD and C-SVM.

The modules, from the public interface down:

- `fit`, `multiclass`, `warm`: cold fits, one-vs-one classification, and incremental fits.
- `machine`: a fitted model and its decision function.
- `formulations`: SVDD and C-SVM as instances of one dual problem.
- `dual`, `smo`: working-set selection, and the compiled SMO steps.
- `kernel_cache`, `kernel_sums`: cached kernel rows, and tiled evaluation of the kernel.
- `kernel`, `space`, `validation`: kernel functions, the transform of input rows, and argument checks.
- `fast_math`, `simd`: vectorisable float32 functions, and explicit vector instructions.

`learning_rules` holds the rules of HAD that the engine and the estimators share. A *row* is a sample in the caller's
units, and a *point* is that row after centring, scaling and conversion to float32.
"""

from oddhost.svm.fast_math import fast_exp
from oddhost.svm.fit import fit_svdd, fit_svm
from oddhost.svm.kernel import Kernel
from oddhost.svm.machine import Machine
from oddhost.svm.multiclass import OneVsOneModel, fit_one_against_one
from oddhost.svm.warm import WarmSVDD, WarmSVM

__all__ = [
    "Kernel",
    "Machine",
    "OneVsOneModel",
    "WarmSVDD",
    "WarmSVM",
    "fast_exp",
    "fit_one_against_one",
    "fit_svdd",
    "fit_svm",
]
