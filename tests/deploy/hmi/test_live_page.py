"""The page, the terminal and `bumpless control`, on a loop in a child process. Tests check the twin's log."""

import io
import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from bumpless.api import control, deploy, replay
from bumpless.cli.main import main
from bumpless.deploy.hmi.http_client import PageAddress
from bumpless.deploy.hmi.http_handlers import PageApplication
from bumpless.plant.errors import InputError
from support import deploy_fixtures as fixtures
from support.commissioning_fixtures import read_events, save_policy
from support.loop_harness import collect_result, wait_until
from support.peer_processes import require_dependency

MARKUP_NAME = '</script><img src=x onerror="window.ran=1">\n"\\'


@pytest.fixture
def policy(tmp_path):
    return save_policy(
        tmp_path / "policy.onnx", name=MARKUP_NAME, changes={"sensors.ambient.unit": MARKUP_NAME}
    )


def read_address(state_dir):
    for path in state_dir.glob("*/page-*.json"):
        with suppress(ValueError, FileNotFoundError):
            saved = json.loads(path.read_text())
            return PageAddress(*(saved[key] for key in PageAddress._fields))
    return None


def start_page(served, policy, state_dir, *options, **popen):
    child = served.start_deploy(policy, "--page", *options, **popen)
    wait_until(
        lambda: child.poll() is not None or ((page := read_address(state_dir)) and page.fetch_status()), 60
    )
    assert child.poll() is None, child.communicate()
    return child, read_address(state_dir)


def send_request(page, method, path, body=None, **headers):
    with closing(HTTPConnection("127.0.0.1", page.port, timeout=30)) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


@contextmanager
def open_browser_tab():
    arguments = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=arguments, chromium_sandbox=os.geteuid() != 0
        )
        expect.set_options(timeout=30_000)
        with closing(browser):
            yield browser.new_page()


def test_an_operator_engages_sees_a_trip_and_resets_it_in_a_browser(slow_twin, policy, state_dir):
    require_dependency(shutil.which("chromium"), "chromium on the PATH, to test the live page in a browser")
    with open_browser_tab() as tab:
        requested_urls, errors = [], []
        tab.on("request", lambda request: requested_urls.append(request.url))
        tab.on("pageerror", errors.append)
        child, page = start_page(slow_twin, policy, state_dir)
        tab.goto(page.url)
        expect(tab.locator("#state")).to_have_text("shadow")
        expect(tab.locator("#engage")).to_be_disabled()
        tab.goto(page.link)
        page.send_command("authority 0%")
        expect(tab.locator("#policy-info")).to_contain_text("authority 0%")
        tab.click("#engage")
        page.send_command("authority 100%")
        expect(tab.locator("#policy-info")).to_contain_text("authority 100%")
        expect(tab.locator("#question")).to_contain_text("with 0% authority")
        tab.click("#yes")
        expect(tab.locator("#reply")).to_contain_text("Not done: the confirmation was for")
        tab.click("#engage")
        assert (page.token not in tab.url, slow_twin.log.list_writes()) == (True, [])
        tab.click("#yes")
        expect(tab.locator("#state")).to_have_text("active")
        assert slow_twin.log.find_grant_time()
        tab.fill("#authority", "40")
        tab.click("#set")
        expect(tab.locator("#policy-info")).to_contain_text("authority 40%")

        slow_twin.inject_fault("bad level")
        expect(tab.locator("#state")).to_have_text("tripped")
        expect(tab.locator("#why")).to_have_text("level is bad or outside its range.")
        expect(tab.locator("#alarms .warning")).to_contain_text("level is bad")
        assert wait_until(slow_twin.log.find_shed_time) >= slow_twin.log.find_safe_time()
        slow_twin.inject_fault("clear")
        expect(tab.locator("#why")).to_contain_text("no longer detected")
        tab.click("#reset")
        expect(tab.locator("#state")).to_have_text("shadow")
        assert not list(state_dir.glob("*/trip-*"))

        expect(tab.locator("#policy-info")).to_contain_text("</script><img src=x")
        expect(tab.locator("#setpoints")).to_contain_text("11 to 13")
        expect(tab.locator("figure")).to_have_count(5)
        code, result = collect_result(child)
        expect(tab.locator("#lost")).to_be_visible()
        assert (tab.evaluate("window.ran"), tab.locator("img").count()) == (None, 0)
        assert all(url.startswith(page.url) for url in requested_urls)
        commands = [
            (event["source"], event["command"])
            for event in read_events(result["recording"])
            if "command" in event
        ]
        assert (code, commands[3:]) == (0, [("page", "engage"), ("page", "authority 40%"), ("page", "reset")])

        replayed = replay(result["recording"])
        tab.goto(f"file://{replayed['page']}")
        expect(tab.locator("figure")).to_have_count(10)
        assert (replayed["ok"], tab.evaluate("window.ran"), errors) == (True, None, [])


def test_a_request_with_no_token_or_from_another_origin_changes_nothing(slow_twin, policy, state_dir):
    child, page = start_page(slow_twin, policy, state_dir)
    token, other = f"Bearer {page.token}", f"http://127.0.0.1:{page.port + 1}"
    for headers in (
        {"Origin": page.url},
        {"Origin": page.url, "Authorization": "Bearer "},
        {"Origin": page.url, "Authorization": token[:-1] + "é"},
        {"Authorization": token},
        {"Authorization": token, "Origin": other},
        {"Authorization": token, "Origin": "null"},
        {"Authorization": token, "Origin": "http://127.0.0.2", "Host": "127.0.0.2"},
    ):
        assert send_request(page, "POST", "/command", "engage", **headers)[0] == 403
    assert send_request(page, "GET", "/command?engage", Origin=page.url, Authorization=token)[0] == 404
    assert send_request(page, "GET", "/status", Host="127.0.0.2")[0] == 403
    slow_twin.wait_periods(3)
    texts = [send_request(page, "GET", path)[1] for path in ("/metrics", "/status", "/trends", "/")]
    metrics = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(texts[0])
        for sample in family.samples
    }
    assert metrics["bumpless_rejected_requests_total",] == 8
    assert (metrics["bumpless_state", "shadow"], metrics["bumpless_state", "active"]) == (1, 0)
    assert metrics["bumpless_measured", "ambient", MARKUP_NAME] == 20
    assert metrics["bumpless_limit_distance", "operate", "level", "cm"] == pytest.approx(6, abs=0.02)
    assert stat.S_IMODE(next(state_dir.glob("*/page-*.json")).stat().st_mode) == 0o600
    child.terminate()
    texts += child.communicate(timeout=30)
    assert not any(page.token in text for text in texts)
    assert (slow_twin.log.list_writes(), read_address(state_dir)) == ([], None)


def test_overloading_stopping_and_killing_the_page_skip_no_cycle(slow_twin, policy, state_dir):
    child, page = start_page(slow_twin, policy, state_dir, "--engage")
    start, done = wait_until(slow_twin.log.find_grant_time), threading.Event()
    status_codes = []

    def send_requests(path):
        while not done.is_set():
            status_codes.append(send_request(page, "GET", path)[0])

    threads = [threading.Thread(target=send_requests, args=(path,)) for path in ("/trends", "/metrics")]
    for thread in threads:
        thread.start()
    slow_twin.wait_periods(3)
    wait_until(lambda: len(status_codes) > 20)
    done.set()
    for thread in threads:
        thread.join()
    os.kill(page.pid, signal.SIGSTOP)
    slow_twin.wait_periods(3)
    os.kill(page.pid, signal.SIGKILL)
    wait_until(page.fetch_status, 60)
    end = slow_twin.twin.time_s
    assert page.send_command("disengage")["outcome"] == "taken"
    assert wait_until(slow_twin.log.find_shed_time) > end
    times = [write["time"] for write in slow_twin.log.list_events("write", start, end)]
    assert np.diff(times).max() < 2 * fixtures.PERIOD
    code, result = collect_result(child)
    assert (code, result["skipped_cycles"]) == (0, 0)


def test_a_service_is_engaged_swapped_and_reset_from_another_process(
    served_twin, policy, state_dir, tmp_path, capfd
):
    def run_control(*words):
        code = main(["control", *map(str, words), "--equipment", str(served_twin.file.path)])
        return code, "".join(capfd.readouterr())

    assert run_control("status")[0] == 2
    child, page = start_page(served_twin, policy, state_dir, stdin=subprocess.DEVNULL)
    assert run_control("link") == (0, page.link + "\n")
    assert run_control("engage")[0] == 0
    assert served_twin.twin.plc.granted
    other = save_policy(tmp_path / "other.onnx", 0.03, changes={"sensors.ambient.unit": MARKUP_NAME})
    code, output = run_control("swap", other)
    assert (code, "Policy bench" in output, served_twin.log.find_shed_time()) == (0, True, None), output
    assert run_control("authority", "7")[0] == 2
    served_twin.inject_fault("permissive no_stop")
    wait_until(served_twin.log.find_shed_time)
    wait_until(lambda: control(served_twin.file)["status"]["state"] == "tripped")
    code, output = run_control("engage")
    assert (code, "the permissive no_stop is lost" in output) == (1, True)
    served_twin.inject_fault("clear")
    served_twin.wait_periods(1)
    assert control(served_twin.file, "reset")["status"]["state"] == "shadow"
    code, result = collect_result(child)
    assert (code, replay(result["recording"])["ok"]) == (0, True)


@pytest.mark.parametrize(
    "query", ["policy=abc&authority=1", f"policy={'0' * 64}", f"policy={'0' * 64}&authority=nan"]
)
def test_a_malformed_confirmation_is_invalid_and_reaches_no_loop(query):
    application, responses = PageApplication(SimpleNamespace(get_status=None, get_trends=None), "token"), []
    environment = {
        "REQUEST_METHOD": "POST",
        "PATH_INFO": "/command",
        "QUERY_STRING": query,
        "wsgi.input": io.BytesIO(b"engage"),
    }
    environment |= {
        "HTTP_HOST": "127.0.0.1",
        "HTTP_ORIGIN": "http://127.0.0.1",
        "HTTP_AUTHORIZATION": "Bearer token",
    }
    application(environment, lambda status, headers: responses.append(status))
    assert responses == ["400 Bad Request"]


def test_the_terminal_shows_the_state_and_takes_commands(slow_twin, policy_path):
    child = slow_twin.start_deploy(policy_path, stdin=subprocess.PIPE)

    def send_line(line, answer):
        child.stdin.write(line + "\n")
        child.stdin.flush()
        return next(output for output in child.stderr if answer in output)

    send_line("engage", "s  active")
    assert slow_twin.log.find_grant_time()
    assert send_line("status", "The policy is in control").startswith("ACTIVE")
    assert "did you mean 'disengage'" in send_line("disengag", "is invalid")
    send_line("disengage", "shadow: disengaged")
    assert wait_until(slow_twin.log.find_shed_time)
    assert collect_result(child)[0] == 0


def test_port_in_use_raises_input_error_before_any_write(served_twin, policy_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="cannot be served"):
        deploy(policy_path, served_twin.file, engage=True, page_port=taken.getsockname()[1])
    assert not served_twin.log.list_writes()
