"""The base class of the libraries' `Options` and `Features`."""

from pydantic import ConfigDict

from epsim.formats.validation import StrictModel


class DocumentedModel(StrictModel):
    """A `StrictModel` whose fields take their descriptions from their docstrings, for the libraries' reference page.

    If a field's default depends on the job, end its docstring with "Default: " and that default in words.
    """

    # pydantic parses each class's source as it is imported, which would slow the start-up if every model did it.
    model_config = ConfigDict(use_attribute_docstrings=True)
