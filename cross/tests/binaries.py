"""The static binaries, run under qemu-user."""

import json
import subprocess

from support import CROSS, DIST, PATIENCE, WithBrokers, run, warm

READINGS = range(2000)


class WithAgent(WithBrokers):
    def setUp(self) -> None:
        super().setUp()
        self.write_main_job("127.0.0.1", "vars: { site: north }")

    def start_agent(self, *build: str) -> "subprocess.Popen[bytes]":
        return self.start("agent", CROSS / "run", *build, "run")

    def stop_agent(self, agent: "subprocess.Popen[bytes]") -> None:
        agent.terminate()
        self.assertEqual(agent.wait(PATIENCE), 0, self.log("agent"))

    def run_main_job(self, *build: str) -> None:
        agent = self.start_agent(*build)
        self.wait_for_subscriptions(1)
        self.publish(READINGS)
        self.assert_arrive(READINGS)
        self.stop_agent(agent)
        self.assertNotRegex(self.log("agent"), "(?i)warn|error")

    def assert_a_panic_unwinds(self, emulator: str, binary: str) -> None:
        """Without files for its event loop, actix panics. The status is 101 only if that is caught above `main`."""
        command = ["prlimit", "--nofile=4", emulator, str(DIST / binary), "check"]
        ran = subprocess.run(command, capture_output=True, text=True, check=False)
        self.assertEqual(ran.returncode, 101, ran.stderr)


class Core(WithAgent):
    def test_armv7_is_at_most_5_mb(self) -> None:
        self.assertLessEqual((DIST / "armv7/weirgate-core").stat().st_size, 5_000_000)

    def test_armv7_runs_the_main_job(self) -> None:
        self.run_main_job("armv7", "--core")

    def test_a_panic_unwinds(self) -> None:
        self.assert_a_panic_unwinds("qemu-arm", "armv7/weirgate-core")


class Full(WithAgent):
    def test_armv7_is_at_most_12_mb(self) -> None:
        self.assertLessEqual((DIST / "armv7/weirgate").stat().st_size, 12_000_000)

    def test_aarch64_runs_the_main_job(self) -> None:
        self.run_main_job("aarch64")

    def test_armv7_runs_the_main_job(self) -> None:
        self.run_main_job("armv7")

    def test_armv6_runs_the_main_job(self) -> None:
        self.run_main_job("armv6")

    def test_x86_64_runs_the_main_job(self) -> None:
        self.run_main_job("x86_64")

    def test_a_panic_unwinds(self) -> None:
        for target, emulator in {"aarch64": "qemu-aarch64", "armv7": "qemu-arm", "armv6": "qemu-arm"}.items():
            self.assert_a_panic_unwinds(emulator, f"{target}/weirgate")
        self.assert_a_panic_unwinds("env", "x86_64/weirgate")


class QueueExchange(WithAgent):
    def exchange(self, writer: str, reader: str) -> None:
        self.set_uplink(up=False)
        agent = self.start_agent(writer)
        self.wait_for_subscriptions(1)
        self.publish(READINGS)
        self.wait_until("all is acknowledged", lambda: self.acknowledged() == len(READINGS))
        self.stop_agent(agent)
        queues = json.loads(run(CROSS / "run", reader, "status", "--json", cwd=self.folder))["queues"]
        self.assertIn(("cloud", len(warm(READINGS))), [(queue["name"], queue["records"]) for queue in queues])
        self.set_uplink(up=True)
        self.start_agent(reader)
        self.assert_arrive(READINGS)

    def test_a_queue_written_on_armv7_drains_on_x86_64(self) -> None:
        self.exchange("armv7", "x86_64")

    def test_a_queue_written_on_x86_64_drains_on_armv7(self) -> None:
        self.exchange("x86_64", "armv7")
