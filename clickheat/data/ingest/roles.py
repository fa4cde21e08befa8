"""Infer the role of an event, such as view, cart or purchase, from its name or URL path.

Names must match in full, so `remove_from_cart` does not have the cart role.

>>> normalize_event_name(" Order  Completed"), infer_role(" Order  Completed")
('order_completed', 'purchase')
>>> infer_role("/cart/add"), infer_role("remove_from_cart")
('cart', None)
"""

import re
from collections.abc import Iterable
from functools import lru_cache

# The normalized event names of each role, separated by spaces.
EVENT_NAMES_BY_ROLE = {
    "view": "view pv clicks page screen pageload page_load pageview page_view page_viewed view_item view_product "
    "item_view product_view product_viewed viewed_product product_list_viewed collection_viewed $pageview "
    "$mp_web_page_view [amplitude]_page_viewed screen_view",
    "cart": "cart carts addtocart add_to_cart added_to_cart add_to_basket product_added product_added_to_cart "
    "wishlist_product_added_to_cart",
    "wishlist": "wishlist fav addtowishlist add_to_wishlist product_added_to_wishlist",
    "checkout": "checkout begin_checkout checkout_started started_checkout initiatecheckout checkout_step "
    "checkout_step_viewed checkout_step_completed "
    "add_shipping_info add_payment_info payment_info_entered payment_info_submitted",
    "purchase": "purchase purchased buy order orders transaction order_completed completed_order order_placed "
    "placed_order checkout_completed in_app_purchase revenue_amount",
    "login": "login log_in logged_in sign_in signed_in",
    "review": "review product_reviewed",
}
ROLES = tuple(EVENT_NAMES_BY_ROLE)
REVENUE_EVENT = "revenue_amount"  # Amplitude's `revenue()` call, which can accompany a shop's own purchase event
_ROLE_BY_EVENT_NAME = {name: role for role, names in EVENT_NAMES_BY_ROLE.items() for name in names.split()}

# Regex alternatives for the words in URL paths, in the most common languages of shop systems.
_CHECKOUT = (
    "checkouts?|kasse|kassa|kassan|kassen|caisse|cassa|afrekenen|finalizar-compra|commander|pokladna|penztar|odeme"
)
_ORDER = "orders?|bestellung|bestelling|commande|pedido|compra|ordine|ordre|zamowienie|objednavka|siparis"
_THANK_YOU_PATTERN = (
    "thank[_-]?you|thanks|success|completed?|finish(ed)?|(vielen-)?danke?|erfolg(reich)?|abgeschlossen|merci|succes"
    "|gracias|exito|grazie|successo|obrigado|sucesso|bedankt|tack|takk?|kiitos|dziekujemy|dekujeme|tesekkurler"
)
_ORDER_RECEIVED_PATTERN = (
    "received|confirmation|confirmed|placed|erhalten|eingegangen|bestaetigt|recue|confirmee|recibido|confirmado"
    "|recebido|ricevuto|confermato|ontvangen|mottagen|modtaget|mottatt|otrzymane|przyjete|prijata|alindi"
)
_CONFIRMATION = "(confirmation|confirmacion|confirmacao|conferma)(-d[eo]l?)?"

# Patterns for the paths of an access log, in which variable segments are replaced by `*`. The first match applies.
_PATH_PATTERN_BY_ROLE = {
    "purchase": rf"/(({_CHECKOUT}|{_ORDER})(/.*)?[/_-]({_THANK_YOU_PATTERN})"
    rf"|({_ORDER})(/\*)?[/_-]({_ORDER_RECEIVED_PATTERN})"
    rf"|{_CONFIRMATION}-({_ORDER})|bestellbestae?tigung)(/\*)?",
    "cart": r"/((cart|basket)/add(/.*)?|add[_-]to[_-](cart|basket)(/.*)?)",
    "wishlist": r"/wishlist/add(/.*)?",
    "checkout": rf"/(checkouts?(?!/cart)([/_-].*)?|({_CHECKOUT})(/(?!cart).*)?)",
    "login": r"/(log[_-]?in|sign[_-]?in|register|create_account)",
    "review": r"/reviews?/(add|new|post)",
    "view": r"^/|/(products?|p|items?|dp|collections|categor(y|ies)|c)(/\*)+|/product_info",
}


def normalize_event_name(name: str) -> str:
    """Return the comparison key of `name`: trimmed, in lower case, and with one underscore between words."""
    return re.sub(r"[\s_]+", "_", name.strip().lower())


def infer_role(name: str) -> str | None:
    """Return the role of the event name or URL path `name`, or None if it is not recognized."""
    normalized_name = normalize_event_name(name)
    if normalized_name.startswith("/"):
        return _infer_path_role(normalized_name)
    return _ROLE_BY_EVENT_NAME.get(normalized_name)


@lru_cache(maxsize=50_000)  # the blocks of an access log mostly repeat the same paths
def _infer_path_role(path: str) -> str | None:
    for role, pattern in _PATH_PATTERN_BY_ROLE.items():
        if re.search(rf"(?:{pattern})(\.\w+)?$", path):  # with an optional file extension
            return role
    return None


def find_order_page_roles(names: Iterable[str]) -> dict[str, str]:
    """Return the view role for `orders` and `order`, which also name account pages, if `names` has another purchase.

    `orders` is included even if it is not among `names`, because the page may be tracked later.
    """
    purchase_names = {normalize_event_name(name) for name in names if infer_role(name) == "purchase"}
    if purchase_names == {"order", "orders"}:
        return {"orders": "view"}
    if purchase_names <= {"order", "orders"}:
        return {}
    return {"orders": "view", "order": "view"} if "order" in purchase_names else {"orders": "view"}


def assign_roles(
    names: Iterable[str], conversion: str | None, explicit_roles: dict[str, str] | None = None
) -> dict[str, str]:
    """Return the role of each of `names` that has one.

    `explicit_roles` overrides the inferred roles. If `conversion` is set, it is the only event with the purchase role.
    """
    role_overrides = {normalize_event_name(name): role for name, role in (explicit_roles or {}).items()}
    conversion_name = normalize_event_name(conversion) if conversion else None
    roles = {}
    for name in names:
        normalized_name = normalize_event_name(name)
        role = role_overrides.get(normalized_name) or infer_role(name)
        if normalized_name == conversion_name:
            role = "purchase"
        elif conversion and role == "purchase":
            role = None
        if role:
            roles[name] = role
    # Beside a shop's own purchase event, REVENUE_EVENT would count each order twice.
    purchase_names = [name for name, role in roles.items() if role == "purchase"]
    revenue_names = [name for name in purchase_names if normalize_event_name(name) == REVENUE_EVENT]
    if len(revenue_names) < len(purchase_names):
        return {name: role for name, role in roles.items() if name not in revenue_names}
    return roles
