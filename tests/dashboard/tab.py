"""The dashboard in a browser, and all that it logged and requested."""

MARKUP = "<img/src=x/onerror=alert(1)><b>bold</b>"
FAILED_FETCH = "Failed to load resource"


class Tab:
    def __init__(self, page):
        self.page = page
        self.requests = []
        self.errors = []
        self.fetches_may_fail = False
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("dialog", lambda dialog: self.errors.append(f"A prompt opened: {dialog.message}"))
        page.on("console", lambda line: line.type in ("error", "warning") and self.errors.append(line.text))

    async def open(self, client, path="/ui"):
        self.origin = client.url
        await self.page.goto(client.url + path)

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    async def say(self, text):
        await self["#message"].fill(text)
        await self["#message"].press("Enter")

    async def enter_key(self, key):
        """Into the field that the dialog chose."""
        await self["#keys input:focus"].fill(key)
        await self.page.keyboard.press("Enter")

    async def injected(self):
        return await self["img[src=x], b:text-is('bold')"].count()

    def check(self):
        assert [each for each in self.errors if not (self.fetches_may_fail and FAILED_FETCH in each)] == []
        urls = [request.url for request in self.requests]
        assert [url for url in urls if not url.startswith((f"{self.origin}/", "data:"))] == []
