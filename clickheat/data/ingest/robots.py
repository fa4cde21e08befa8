"""Detect robots by their user agent.

>>> agents = pl.Series(["Mozilla/5.0 (X11; Linux) Firefox/131.0", "Googlebot/2.1", "kube-probe/1.30", "okhttp/4.12"])
>>> is_robot(agents).to_list()
[False, True, True, True]
>>> is_robot(agents, allow_libraries=True).to_list()
[False, True, True, False]
"""

from functools import cache

import polars as pl

# The agents of load balancers, cluster probes and monitors that the `crawler-user-agents` package does not list.
HEALTH_CHECK_PATTERN = (
    r"(?i)health[ _-]?(check|probe|monitor)|kube-probe|GoogleHC/|Load Balancer Agent|Azure Traffic Manager|^AlwaysOn$"
    r"|Envoy/HC|internal dummy connection|nagios|icinga|^monit/|^munin|^prometheus/|blackbox.exporter|^gatus/"
    r"|^WordPress/|^WP Rocket|Cypress/"
)
# The HTTP libraries with which servers, mobile apps and vendor SDKs send events.
HTTP_LIBRARY_PATTERN = (
    r"(?i)^(python|aiohttp|go-http-client|okhttp|axios|node|undici|got\b|curl|php|guzzle|symfony|java|jetty|ahc/"
    r"|apache-http|libwww-perl|ruby|faraday|rest-?(client|sharp)|dart|ktor|dalvik|wordpress/|woocommerce|salesforce"
    r"|amazon cloudfront|analytics-|posthog-|rudder|segment|snowplow|amplitude|mixpanel|stripe/|shopify)"
    r"|HttpUrlConnection|CFNetwork/"
)
# The browsers inside mobile apps. `crawler-user-agents` lists some of them, and some words that they contain.
IN_APP_BROWSER_PATTERN = (
    r"^Mozilla/5\.0 \((iPhone|iPad|Linux; (U; )?Android).*(; wv\)|MetaIAB|FB_IAB|FBAN/|FBAV/|Instagram|musical_ly"
    r"|TikTok|Bytedance|Pinterest|Snapchat|Twitter|LinkedInApp|WhatsApp|Telegram|Viber|Tumblr|Line/"
    r"|MicroMessenger|KAKAOTALK|NAVER|Daum|GSA/|Mobile/\w+$|Build/AP3A\.240617\.008)"
)
# The words by which a robot identifies itself when it imitates such a browser.
ROBOT_WORD_PATTERN = r"[bB]ot\b|(?i:crawl|spider|preview|compatible|headless|lighthouse|monitor|externalhit|https?:)"


def is_robot(agents: pl.Series, *, allow_libraries: bool = False, allow_in_app: bool = True) -> pl.Series:
    """Return whether each of `agents` is a crawler, health check, monitor or headless browser. Null is not a robot.

    An HTTP library that requests pages in an access log is also a robot. In an analytics export it is the shop's
    server or app reporting a real event, and `allow_libraries` exempts it. `allow_in_app` exempts in-app browsers.
    """
    if agents.dtype == pl.Null:
        agents = agents.cast(pl.String)
    distinct_agents = agents.unique().drop_nulls()
    agent_strings = distinct_agents.cast(pl.String)
    robot_mask = agent_strings.str.contains(_build_crawler_pattern()) | agent_strings.str.contains(HEALTH_CHECK_PATTERN)
    if allow_in_app:
        is_in_app = agent_strings.str.contains(IN_APP_BROWSER_PATTERN) & ~agent_strings.str.contains(ROBOT_WORD_PATTERN)
        robot_mask &= ~is_in_app
    if allow_libraries:
        robot_mask &= ~agent_strings.str.contains(HTTP_LIBRARY_PATTERN)
    return agents.is_in(distinct_agents.filter(robot_mask).implode()).fill_null(False)


@cache
def _build_crawler_pattern() -> str:
    from crawleruseragents import CRAWLER_USER_AGENTS_DATA

    return "|".join(f"(?:{crawler['pattern']})" for crawler in CRAWLER_USER_AGENTS_DATA)
