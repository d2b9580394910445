"""The tarball, the .deb under a real systemd, and the OCI image."""

import json
import shutil
from pathlib import Path

from guest import Guest
from support import CROSS, DIST, Case, run

FLOW = "processors: {log: {type: file_in, paths: [/var/log/app.log]}, out: {type: file_out, from: log, path: %s}}"
COPY = "/var/lib/weirgate/copy"


def package(target: str, *options: str) -> list[Path]:
    return [CROSS.parent / name for name in run(CROSS / "package", target, *options).split()]


class Tarball(Case):
    def test_it_holds_the_binary_and_its_manual_and_matches_its_checksum(self) -> None:
        tarball, deb = package("armv7", "--core")
        checked = run("sha256sum", "--check", "SHA256SUMS", cwd=tarball.parent)
        self.assertLessEqual({f"{tarball.name}: OK", f"{deb.name}: OK"}, set(checked.splitlines()))
        self.assertEqual(run("dpkg-deb", "--field", deb, "Architecture"), "armhf\n")
        run("tar", "--extract", "--strip-components=1", "--file", tarball, cwd=self.folder)
        run("cmp", self.folder / "bin/weirgate", DIST / "armv7/weirgate-core")
        self.assertIn("restart", run("zcat", self.folder / "share/man/man1/weirgate-run.1.gz"))
        self.assertFalse((self.folder / "share/man/man1/weirgate-demo.1.gz").exists())
        ask = "source share/bash-completion/completions/weirgate; COMP_WORDS=(weirgate sta) COMP_CWORD=1"
        offered = run("bash", "-c", f"{ask}; _weirgate weirgate sta weirgate; echo $COMPREPLY", cwd=self.folder)
        self.assertEqual(offered, "status\n")


class Deb(Case):
    def succeed(self, command: str) -> str:
        printed, _, status = self.guest.shell(f"({command}; echo @$?)").rpartition("@")
        self.assertEqual(status, "0", f"{command}\n{printed}")
        return printed.strip()

    def service(self, field: str) -> str:
        return self.succeed(f"systemctl show weirgate --value -p {field}")

    def assert_copied(self, line: str, all_lines: list[str]) -> None:
        self.succeed(f"echo {line} >>/var/log/app.log")
        self.wait_until("the line is copied", lambda: line in self.guest.shell(f"cat {COPY}").split())
        self.assertEqual(self.succeed(f"cat {COPY}").split(), all_lines)

    def test_it_installs_runs_upgrades_and_is_removed(self) -> None:
        for revision in "12":
            built = package("x86_64", "--revision", revision)[1]
            shutil.copy(built, self.folder / f"{revision}.deb")
        built.unlink()
        package("x86_64")
        self.guest = Guest(self, CROSS / "tests/boot-debian", self.folder)
        self.guest.shell("until systemctl is-system-running --wait | grep -qE 'running|degraded'; do sleep 1; done")

        self.assertIn("Write /etc/weirgate/flow.yaml", self.succeed("dpkg -i /root/1.deb"))
        self.assertEqual(self.succeed("systemd-analyze verify --man=no /usr/lib/systemd/system/weirgate.service"), "")
        self.assertEqual(self.service("UnitFileState"), "enabled")
        self.succeed("install -g adm -m 640 /dev/null /var/log/app.log")
        flow = FLOW % '"${COPY}"'
        self.succeed(f"cd /etc/weirgate; echo '{flow}' >flow.yaml; echo COPY={COPY} >device.env")
        self.succeed("echo 'id: mine' >>/etc/weirgate/agent.yaml; systemctl start weirgate")
        self.assert_copied("one", ["one"])
        first = self.service("MainPID")
        self.assertEqual(self.succeed(f"stat -c %U /proc/{first}"), "weirgate")
        dialout = self.succeed("getent group dialout | cut -d: -f3")
        self.assertIn(dialout, self.succeed(f"grep Groups /proc/{first}/status").split())
        self.assertEqual(self.service("DeviceAllow"), "")
        self.assertIn("mine", self.succeed("weirgate status"))
        fed = self.service("WatchdogTimestampMonotonic")
        self.wait_until("the watchdog is fed", lambda: self.service("WatchdogTimestampMonotonic") != fed)
        self.assertEqual(self.service("MainPID"), first)

        self.succeed("dpkg -i /root/2.deb; grep mine /etc/weirgate/agent.yaml")
        self.assertNotIn(self.service("MainPID"), [first, "0"])
        self.assert_copied("two", ["one", "two"])

        self.succeed("dpkg -r weirgate && ! pidof weirgate && grep mine /etc/weirgate/agent.yaml")
        self.succeed("dpkg -i /root/2.deb")
        self.assert_copied("three", ["one", "two", "three"])

        self.succeed("dpkg -P weirgate && ! pidof weirgate")
        left = self.succeed("find /etc /usr /var/lib -path '*weirgate*' -not -path '/var/lib/weirgate/*' | sort")
        written_here = ["/etc/weirgate", "/etc/weirgate/device.env", "/etc/weirgate/flow.yaml"]
        self.assertEqual(left.split(), [*written_here, "/var/lib/weirgate"])
        self.succeed(f"test -s {COPY}")


class Oci(Case):
    def test_each_platform_unpacks_to_its_binary_and_one_runs_as_the_images_user(self) -> None:
        platforms = {"aarch64": ("arm64", ""), "armv7": ("arm", "v7"), "armv6": ("arm", "v6"), "x86_64": ("amd64", "")}
        archive = CROSS.parent / run(CROSS / "oci", *platforms).strip()
        for target, (architecture, variant) in platforms.items():
            choice = [f"--override-arch={architecture}", f"--override-variant={variant}", "--insecure-policy"]
            run("skopeo", *choice, "copy", f"oci-archive:{archive}", f"oci:layout:{target}", cwd=self.folder)
            run("umoci", "unpack", "--image", f"layout:{target}", target, cwd=self.folder)
            run("cmp", self.folder / target / "rootfs/usr/bin/weirgate", DIST / target / "weirgate")

        root, process = (
            self.folder / "x86_64/rootfs",
            json.loads((self.folder / "x86_64/config.json").read_text())["process"],
        )
        self.assertNotEqual(process["user"]["uid"], 0)
        flow = "processors: {a: {type: generate, count: 2, content: hi}, b: {type: stdout, from: a}}"
        (root / "etc/weirgate/flow.yaml").write_text(flow)
        user = f"--userspec={process['user']['uid']}:{process['user']['gid']}"
        self.assertEqual(run("env", *process["env"], "/usr/sbin/chroot", user, root, *process["args"]), "hi\nhi\n")
        self.assertTrue((root / "var/lib/weirgate/identity").exists())
