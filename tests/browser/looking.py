"""Finding things on the viewer's page."""

from playwright.sync_api import expect


def visit(page, url, view):
    """Load a view from its address alone, and wait until it is drawn."""
    page.goto("about:blank")
    page.goto(f"{url}#/{view}")
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")


def chart(page, metric):
    return page.locator(f'figure[data-metric="{metric}"]')


def point_at_step(page, metric, step, last_step):
    """Move the mouse to a step of a chart that shows the steps from 0 to `last_step`."""
    figure = chart(page, metric)
    expect(figure.locator(".u-over")).to_be_visible()
    # A live run's redraw replaces the plot and keeps the figure, so the plot is found and measured in one go.
    box = figure.evaluate(
        """figure => {
            figure.scrollIntoView({ block: "nearest" });
            return figure.querySelector(".u-over").getBoundingClientRect().toJSON();
        }"""
    )
    page.mouse.move(box["x"] + (box["width"] - 2) * step / last_step + 1, box["y"] + box["height"] / 2)


def enter(page, label, value):
    page.get_by_label(label, exact=True).fill(str(value))
    page.keyboard.press("Enter")


def rows_of(page, name):
    """A table's rows, as dicts by heading."""
    cells = "table => [...table.rows].map(row => [...row.cells].map(cell => cell.textContent))"
    headings, *rows = page.get_by_role("table", name=name, exact=True).evaluate(cells)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def wait_for_drawing(page, address_part):
    """Wait until the address has `address_part`, and the page has drawn it."""
    page.wait_for_url(lambda url: address_part in url)
    page.evaluate("new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)))")  # For `hashchange`.
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
