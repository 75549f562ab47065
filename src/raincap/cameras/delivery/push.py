"""Pushes alerts with their pictures through Apprise: to ntfy, Telegram, Pushover, mail and many more."""

import logging
import re
from collections.abc import Sequence
from datetime import datetime

from raincap.cameras.delivery.courier import Undelivered
from raincap.cameras.delivery.journal import Post
from raincap.errors import UsageError, import_extra

_TRIES_WITH_PICTURE = 3  # Some servers take none, and Apprise does not tell that from other failures.
_HARMLESS = re.compile(r"(?<=error=)\d+|connection error", re.IGNORECASE)  # of what Apprise says

_log = logging.getLogger(__name__)

logging.getLogger("apprise").propagate = False  # Its messages hold topics and tokens.
logging.getLogger("apprise").addHandler(logging.NullHandler())


class Push:
    """`earlier` are the URLs that were given before this one. Of a URL, only the service's name is shown or kept."""

    def __init__(self, url: str, earlier: Sequence[str] = ()) -> None:
        self._apprise = apprise = import_extra("apprise", "notify", "--notify")
        # By default it follows redirects, and has each phone fetch its icon from GitHub.
        asset = apprise.AppriseAsset(
            app_id="raincap", app_desc="raincap", app_url="", image_url_mask="", image_url_logo="", http_redirects=False
        )
        service, where = apprise.Apprise.instantiate(url, asset), f"notify, URL {len(earlier) + 1}"
        if service is None:
            raise UsageError(f"{where}: Apprise cannot use it. https://github.com/caronc/apprise lists their forms")
        kind = str(service.service_name)
        if kind == "ntfy" and service.mode == "cloud" and "ntfy.sh/" not in url:  # It would take a host for a topic.
            raise UsageError(f"{where}: name both the server and the topic, as in ntfys://ntfy.sh/TOPIC")
        if len(service) > 1:  # Or one that fails would have the others get each alert again and again.
            raise UsageError(f"{where}: give each recipient a URL of its own")
        twins = sum(type(apprise.Apprise.instantiate(each)) is type(service) for each in earlier)
        self.key = self.name = f"notify {kind}" + f" #{twins + 1}" * bool(twins)
        self._services = apprise.Apprise(service, asset=asset)

    def send(self, post: Post, failures: int) -> None:
        try:
            self._push(post)
        except Undelivered:
            if not post.picture or failures < _TRIES_WITH_PICTURE:
                raise
            self._push(post._replace(picture=None))
            _log.warning("%s: it took the alert only without its picture", self.name)

    def _push(self, post: Post) -> None:
        row, memory = post.row, self._apprise.attachment.memory.AttachMemory
        result = self._services.notify(
            f"{row['message']}\n{datetime.fromisoformat(row['time']):%d %b %H:%M:%S}, id {row['id']}",
            title=", ".join([row["camera"], *row.get("alerts", [])]),
            body_format="text",
            attach=post.picture and memory(post.picture, f"{row['id']}.jpg", "image/jpeg"),
        )
        if not result:
            hint = _HARMLESS.search(" ".join(entry.message for entry in result.logs()))
            raise Undelivered(f"not sent ({hint[0].lower()})" if hint else "not sent")
