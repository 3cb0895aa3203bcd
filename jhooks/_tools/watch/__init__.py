"""Records statistics of activations, parameters and gradients from a loop that is not edited.

1. The first watched site in a call of an outermost module takes that step's number from a count on
   the device. It does so in that module's own trace. Inner traces close over the number, and a
   backward pass gets it as a residual.
2. Each site emits the number and its value (`sending.py`). The reduction and the callback lie in a
   `cond`, so a step that is not due only tests its number.
3. The host must know when a step is whole. So each site also sends how many derivatives will pass
   it, and each of those reports when it has (`derivatives.py`). `assembly.py` then names the
   values, as a capture would.

Words:
    step: One run of the outermost module. It is *due* if it is to be recorded.
    source: One call, point or read of a parameter, as it was traced.
    message: What the host gets of one value: the results of `reduce`.
    record: All the numbers of one step.
"""

from jhooks._tools.watch.api import Watch as Watch, watch as watch
