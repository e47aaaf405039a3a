"""Getting at the fit that Ctrl-C leaves."""

import pytest

from gpustats import Interrupted


def fit_so_far(function, *arguments, **options):
    with pytest.raises(Interrupted) as caught:
        function(*arguments, **options)
    return caught.value.fit
