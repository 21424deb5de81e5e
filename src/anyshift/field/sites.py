"""Which site `adapt`, `update` and `calibrate` write, and which one they start from."""

import logging

from anyshift.core.errors import UserError
from anyshift.model.model import Model, Run, open_model, with_site
from anyshift.model.site import FIELD, SOURCE, check_site_name

log = logging.getLogger(__name__)


def site_to_write(run: Run, site: str | None, *, changes_head: bool = True) -> Model:
    """Return the model with the site that is to be written answering, and without its old rule.

    A new site starts as the model that was trained. Without a name, the site that answers is
    written, or else a new site `field` in place of `source`.
    """
    model = open_model(run)
    if site is None and model.site == SOURCE and FIELD in model.sites:
        raise UserError(f"The model already has a site '{FIELD}'. Say which to write with --site.")
    if site == SOURCE and (changes_head or SOURCE not in model.sites):
        raise UserError(f"The site '{SOURCE}' is the model as it was trained. Name another --site.")
    if site is None:
        site = FIELD if model.site == SOURCE else model.site
    if check_site_name(site) in model.sites:
        start = model.sites[site]
        if start.rule and changes_head:
            log.warning(f"The site '{site}' loses its guarantee. Run `anyshift calibrate` again.")
    else:
        first = SOURCE if SOURCE in model.sites else next(iter(model.sites))
        start = model.sites[first]
        if len(model.sites) > 1 or first != SOURCE:
            log.info(f"The new site '{site}' starts from the site '{first}'.")
        if start.rule and changes_head:
            log.warning(f"The site '{site}' has no guarantee. Run `anyshift calibrate` on it.")
    return with_site(model, start.without_rule(), site)
