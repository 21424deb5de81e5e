"""anyshift as a scikit-learn estimator."""

import tempfile
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from anyshift.auto.entry import train
from anyshift.core.errors import UserError
from anyshift.data import match_classes
from anyshift.data.readers.dataframes import image_column
from anyshift.data.readers.memory import pandas_index
from anyshift.model.shares import Shares

__all__ = ["Classifier"]


class Classifier(ClassifierMixin, BaseEstimator):
    """An image classifier for `cross_val_score`, `GridSearchCV` and `Pipeline`.

    `X` is a list, array, Series or DataFrame column of paths or images. An image that cannot be
    read is an error, since every row needs an answer.

    Parameters
    ----------
    adapt
        A test-time adapter for predicting. It makes an image's answer depend on the others in the
        same call.
    shares
        Each class's share of the images, for `adapt="auto"` or the setting `field`.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    **settings
        The keywords of `anyshift.train`, such as `method`, `size` or `budget`.

    Attributes
    ----------
    classes_
        The labels that `fit` saw, sorted and of their own type.
    model_
        The trained `anyshift.Model`, which can be saved, exported and served.

    Examples
    --------
    >>> from sklearn.model_selection import cross_val_score
    >>> paths = sorted(Path("photos").glob("*/*"))
    >>> labels = [path.parent.name for path in paths]
    >>> classifier = Classifier(method="probe", backbone="facebook/dinov2-small")
    >>> cross_val_score(classifier, paths, labels, cv=3)
    array([0.94, 0.96, 0.95])
    """

    def __init__(
        self,
        *,
        adapt: str | None = None,
        shares: Shares = None,
        device: str = "auto",
        **settings: Any,
    ) -> None:
        self.adapt, self.shares, self.device, self._settings = adapt, shares, device, settings

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return `adapt`, `shares`, `device` and the training settings that were given."""
        return {"adapt": self.adapt, "shares": self.shares, "device": self.device, **self._settings}

    def set_params(self, **params: Any) -> Self:
        """Change or add parameters, and return the estimator. `fit` checks their names."""
        self.__init__(**self.get_params() | params)  # type: ignore[misc]
        return self

    def fit(self, X: Any, y: Any) -> Self:
        """Train on the images `X` with the labels `y`, and return the estimator."""
        check_classification_targets(y := column_or_1d(y, warn=True))
        self.classes_, indices = np.unique(y, return_inverse=True)
        data = _images(X), self._names()[indices]
        settings: dict[str, Any] = {"strict": True} | self._settings
        if settings.get("field") is not None:
            settings["shares"] = self.shares
        with tempfile.TemporaryDirectory() as folder:
            self.model_ = train(data, folder, device=self.device, **settings)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities `(images, classes)`, in the order of `classes_`."""
        check_is_fitted(self, "model_")
        images = _images(X)
        data = images, [None] * len(images)  # as a pair, it is one image a row whatever its shape
        shares = self.shares if self.adapt == "auto" else None
        rows = self.model_.predict_proba(
            data, adapt=self.adapt, shares=shares, device=self.device, strict=True
        )
        if len(rows) != len(images):
            raise UserError(
                "X holds a video or another file of several frames. Give single frames."
            )
        return rows[:, match_classes(self._names().tolist(), self.model_.classes)]

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable of `classes_` for each image."""
        winners = self.predict_proba(X).argmax(1)
        return self.classes_[winners]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags  # paths or pictures, and never a table of numbers
        inputs.two_d_array = False
        inputs.one_d_array = inputs.three_d_array = inputs.string = True
        return tags

    def _names(self) -> np.ndarray:
        names = np.array([str(label).strip() for label in self.classes_])
        if len(set(names) - {""}) < len(names):
            raise UserError("Some labels are blank, or differ only in the spaces around them.")
        return names


def _images(X: Any) -> Any:
    """Return `X` as a sequence with one image in each row."""
    if pandas_index(X) is not None and X.ndim == 2:
        return image_column(X)
    if isinstance(X, np.ndarray) and X.ndim == 2 and X.shape[1] == 1:  # a column of paths
        return X[:, 0]
    if isinstance(X, str | bytes) or not hasattr(X, "__len__"):
        raise UserError("X must hold one path or image for each row, as a list or an array does.")
    return X
