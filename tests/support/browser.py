"""Actions for the tests that drive Chromium."""


def click_element(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).first.click()
