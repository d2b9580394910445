"""The bootable image, in QEMU."""

import re
import time
from pathlib import Path

import time_server
from guest import Guest
from support import CROSS, PATIENCE, WithBrokers, run

AGENT = "$(pidof weirgate)"


class WithImage(WithBrokers):
    def make_image(self, target: str = "aarch64", *options: str) -> Path:
        """It holds no certificate and no variable."""
        self.target, image = target, self.folder / "card.img"
        self.write_main_job("10.0.2.100", 'vars: { site: "${SITE}" }')
        files = ["--config", "agent.yaml", "--flow", "flow.yaml", "--file", "ca.crt", "--output", str(image)]
        quick = ["--no-build", "--no-check", "--data-size", "128", "--ntp", time_server.ADDRESS]
        run(CROSS / "image", target, *files, *quick, *options, cwd=self.folder)
        return image

    def personalise(self, image: Path, name: str = "device", variables: bytes = b"SITE=north\n") -> Path:
        self.issue(name)
        (self.folder / f"{name}.env").write_bytes(variables)
        for kind in ("crt", "key", "env"):
            run("mcopy", "-o", "-i", f"{image}@@16M", self.folder / f"{name}.{kind}", f"::weirgate/device.{kind}")
        return image

    def boot(self, image: Path, *options: str) -> Guest:
        reach = ["--reach", str(self.local), "--reach", str(self.uplink)]
        return Guest(self, CROSS / "boot", self.target, "--image", image, *reach, *options)

    def forward(self, numbers: range = range(500)) -> None:
        self.wait_for_subscriptions(1)
        self.publish(numbers)
        self.assert_arrive(numbers)

    def idle_bytes(self, guest: Guest, when: str) -> int:
        """The agent's RSS, once both brokers are connected."""
        self.wait_for_subscriptions(1)
        self.wait_until("the uplink is up", lambda: "Sending CONNACK to gw-" in self.log("hq"))
        time.sleep(5)
        # This counts the pages. The figure in `status` lags behind.
        counts = guest.shell(f"cat /proc/{AGENT}/smaps_rollup")
        kib, own = map(int, re.findall(r"^(?:Rss|Anonymous):\s*(\d+)", counts, re.MULTILINE))
        print(f"RSS {when} traffic: {kib} KiB, {own} of them heap and stack; ", end="", flush=True)
        return kib * 1024

    def assert_idles_in_5_mb_and_forwards(self, guest: Guest) -> None:
        self.assertLessEqual(self.idle_bytes(guest, "before"), 5_000_000)
        self.forward()


class Arm64In64Mb(WithImage):
    def test_five_power_cuts_lose_nothing_acknowledged(self) -> None:
        image, sent = self.personalise(self.make_image()), 0
        for cut in range(5):
            guest = self.boot(image, "--memory", "64")
            guest.wait_for("running 5 processors")
            self.wait_for_subscriptions(1)
            # With the uplink down, what was acknowledged exists on the card alone.
            self.set_uplink(up=cut % 2 == 1)
            goal, deadline = self.acknowledged() + 1500, time.monotonic() + PATIENCE
            while self.acknowledged() < goal:
                self.assertLess(time.monotonic(), deadline, guest.console())
                self.publish(range(sent, sent := sent + 500))
            guest.pull_the_plug()
            print(f"{sent} sent, {self.acknowledged()} taken, {len(self.arrivals())} arrived; ", end="", flush=True)
        self.set_uplink(up=True)
        self.boot(image, "--memory", "64")
        self.assert_arrive(range(sent))

    def test_a_burst_during_an_outage_is_stored_and_drained(self) -> None:
        self.boot(self.personalise(self.make_image()), "--memory", "64")
        self.wait_for_subscriptions(1)
        self.set_uplink(up=False)
        self.publish(range(20_000))
        self.wait_until("all is acknowledged", lambda: self.acknowledged() == 20_000)
        self.set_uplink(up=True)
        self.assert_arrive(range(20_000))

    def test_it_sets_its_clock_forwards_and_idles_in_5_mb(self) -> None:
        in_1970 = ["-rtc", "base=1970-01-02", *time_server.start()]
        guest = self.boot(self.personalise(self.make_image()), "--memory", "64", "--shell", "--", *in_1970)
        guest.wait_for("the clock is set")
        self.assertAlmostEqual(int(guest.shell("date +%s")), time.time(), delta=600)
        self.assert_idles_in_5_mb_and_forwards(guest)
        self.idle_bytes(guest, "after")

    def test_the_root_is_read_only_nobody_can_log_in_and_the_agent_comes_back(self) -> None:
        guest = self.boot(self.personalise(self.make_image()), "--memory", "64", "--shell")
        self.wait_for_subscriptions(1)
        self.assertEqual(guest.shell("touch /etc/x /boot/x").count("Read-only file system"), 2)
        self.assertEqual(guest.shell("cut -d: -f2 /etc/passwd").split(), ["*", "*"])
        self.assertNotIn("LISTEN", guest.shell("netstat -lt"))
        self.assertEqual(guest.shell(f"stat -c %U /proc/{AGENT}"), "weirgate")
        guest.shell(f"kill -9 {AGENT}")
        guest.wait_for("running 5 processors", times=2)
        self.forward()


class Clones(WithImage):
    def identify(self, image: Path, mac: str, number: int) -> tuple[str, str, str]:
        """Boots a card, and gives its topic, its client id and the name in its certificate."""
        connected = self.log("local").count("Sending CONNACK to gw-")
        guest = self.boot(image, "--mac", mac)
        self.wait_until("it connects", lambda: self.log("local").count("Sending CONNACK to gw-") > connected)
        client = re.findall(r"Sending CONNACK to (gw-\S+)", self.log("local"))[-1]
        self.wait_until("it subscribes", lambda: f"Sending SUBACK to {client}" in self.log("local"))
        self.publish(range(number, number + 1))
        self.wait_until("it forwards", lambda: self.arrivals() and self.arrivals()[-1][1]["n"] == number)
        guest.pull_the_plug()
        client, certificate = re.findall(r" as (gw-\S+) .*u'(\w+)'", self.log("hq"))[-1]
        return self.arrivals()[-1][0], client, certificate

    def test_a_copy_of_a_used_card_gets_its_own_id_certificate_and_variables(self) -> None:
        original, copy = self.personalise(self.make_image(), "first"), self.folder / "copy.img"
        first = self.identify(original, "52:54:00:00:00:01", 1)
        run("cp", "--sparse=always", original, copy)
        self.personalise(copy, "second", '\ufeff# From Notepad\r\n\r\nSITE = "Süd=$(id)"\r\n'.encode())
        second = self.identify(copy, "52:54:00:00:00:02", 2)
        self.assertEqual((first[0].split("/")[2], first[2]), ("north", "first"))
        self.assertEqual((second[0].split("/")[2], second[2]), ("Süd=$(id)", "second"))
        self.assertNotEqual(first[0].split("/")[1], second[0].split("/")[1])
        self.assertNotEqual(first[1], second[1])
        self.assertEqual(self.identify(original, "52:54:00:00:00:01", 3), first)
        self.assertEqual(self.identify(copy, "52:54:00:00:00:02", 4), second)


class OtherMachines(WithImage):
    def test_armv7_forwards_and_idles_in_5_mb(self) -> None:
        guest = self.boot(self.personalise(self.make_image("armv7")), "--shell")
        self.assert_idles_in_5_mb_and_forwards(guest)
        self.assertLessEqual(self.idle_bytes(guest, "after"), 5_000_000)

    def test_x86_64_forwards(self) -> None:
        self.boot(self.personalise(self.make_image("x86_64")))
        self.forward()

    def test_u_boot_starts_the_kernel_for_real_boards(self) -> None:
        firmware = Path(run(CROSS / "unpack", "amd64", "u-boot-qemu").strip()) / "usr/lib/u-boot/qemu_arm64/u-boot.bin"
        image = self.personalise(self.make_image("aarch64", "--kernel", "linux-image-arm64"))
        self.boot(image, "--firmware", str(firmware))
        self.forward()

    def test_both_arm_builds_run_on_the_16_kib_pages_of_a_raspberry_pi_5(self) -> None:
        extra = ["--kernel", "trixie/linux-image-arm64-16k", "--file", str(CROSS.parent / "dist/armv7/weirgate-core")]
        image = self.personalise(self.make_image("aarch64", *extra))
        guest = self.boot(image, "--memory", "256", "--shell", "--", "-cpu", "cortex-a76")
        self.forward()
        self.assertRegex(guest.shell(f"grep -m1 KernelPageSize /proc/{AGENT}/smaps"), " 16 kB")
        guest.shell("cp /boot/weirgate/weirgate-core /tmp")
        guest.shell(
            "echo 'processors: {a: {type: generate, count: 3, content: hi}, b: {type: stdout, from: a}}' >/tmp/f"
        )
        printed = guest.shell("SITE=x /tmp/weirgate-core run /tmp/f --data-dir /data/armv7")
        self.assertEqual(printed.splitlines().count("hi"), 3, printed)
