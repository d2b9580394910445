// A storage card that fails on request, and that knows what a power cut would leave. It is preloaded into one agent,
// and touches only the files below $CARD/live.
//
// $CARD/synced has an entry for each file and folder, named by its inode and time of birth:
//   ID        a file's bytes, or a folder's lines of "ID NAME", as of its last fsync
//   ID.dirty  a byte for each page, set if that has been written since
//
// As in Linux, a failed fsync marks the pages clean: they can still be read, and never reach the card.
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/xattr.h>
#include <unistd.h>

enum { PAGE = 4096 };

// The file $CARD/mood, which card.py writes. The last three are percentages of calls.
static volatile const struct {
  unsigned char is_full, is_read_only, lies, read_errors, write_errors, sync_errors;
} *mood;
static char card[PATH_MAX / 2], live[PATH_MAX];
static _Atomic unsigned long long dice;

// These bypass this library and libfaketime, which shifts the times of files.
static int open_raw(const char *path, int flags) { return syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, 0600); }
static long write_raw(int fd, const void *bytes, size_t size, off_t at) { return syscall(SYS_pwrite64, fd, bytes, size, at); }
static int describe(int folder, const char *name, struct statx *about) {
  return syscall(SYS_statx, folder, name, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS | STATX_BTIME, about);
}

__attribute__((constructor)) static void insert_card(void) {
  char path[PATH_MAX];
  snprintf(card, sizeof card, "%s", getenv("CARD"));
  snprintf(live, sizeof live, "%s/live", card);
  snprintf(path, sizeof path, "%s/mood", card);
  int fd = open_raw(path, O_RDONLY);
  mood = mmap(NULL, sizeof *mood, PROT_READ, MAP_SHARED, fd, 0);
  close(fd);
  dice = strtoull(getenv("CARD_SEED"), NULL, 10);
}

static int fail(int error) { return errno = error, -1; }

static int happens(unsigned percent) {
  unsigned long long throw = dice += 0x9E3779B97F4A7C15;
  return percent && ((throw ^ throw >> 31) * 0xBF58476D1CE4E5B9 >> 32) % 100 < percent;
}

static int is_path_on_card(const char *path) { return mood && strncmp(path, live, strlen(live)) == 0; }

static char *path_of(int fd, char path[static PATH_MAX]) {
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  ssize_t length = readlink(link, path, PATH_MAX - 1);
  path[length > 0 ? length : 0] = 0;
  return path;
}

static int is_on_card(int fd, struct statx *about) {
  char path[PATH_MAX];
  if (describe(fd, "", about) || !(S_ISREG(about->stx_mode) || S_ISDIR(about->stx_mode))) return 0;
  return is_path_on_card(path_of(fd, path));
}

static char *id_of(const struct statx *about, char id[static 64]) {
  sprintf(id, "%llu-%lld-%u", about->stx_ino, about->stx_btime.tv_sec, about->stx_btime.tv_nsec);
  return id;
}

static char *entry(const struct statx *about, const char *suffix, char path[static PATH_MAX]) {
  char id[64];
  snprintf(path, PATH_MAX, "%s/synced/%s%s", card, id_of(about, id), suffix);
  return path;
}

// Gives the error that this write meets, or notes its pages. `at` is -1 for the descriptor's own place.
static int before_write(int fd, size_t size, off_t at) {
  struct statx about;
  char path[PATH_MAX];
  if (!is_on_card(fd, &about)) return 0;
  if (at < 0) at = fcntl(fd, F_GETFL) & O_APPEND ? (off_t)about.stx_size : lseek(fd, 0, SEEK_CUR);
  if (mood->is_read_only) return EROFS;
  if (mood->is_full && at + size > (about.stx_size + PAGE - 1) / PAGE * PAGE) return ENOSPC;
  if (happens(mood->write_errors)) return EIO;
  int dirty = open_raw(entry(&about, ".dirty", path), O_WRONLY | O_CREAT);
  for (size_t page = at / PAGE; page * PAGE < at + size; page++) write_raw(dirty, "\1", 1, page);
  close(dirty);
  return 0;
}

ssize_t write(int fd, const void *bytes, size_t size) {
  int error = before_write(fd, size, -1);
  return error ? fail(error) : syscall(SYS_write, fd, bytes, size);
}

ssize_t pwrite64(int fd, const void *bytes, size_t size, off64_t at) {
  int error = before_write(fd, size, at);
  return error ? fail(error) : write_raw(fd, bytes, size, at);
}

ssize_t writev(int fd, const struct iovec *parts, int count) {
  size_t size = 0;
  for (int part = 0; part < count; part++) size += parts[part].iov_len;
  int error = before_write(fd, size, -1);
  return error ? fail(error) : syscall(SYS_writev, fd, parts, count);
}

ssize_t pread64(int fd, void *bytes, size_t size, off64_t at) {
  struct statx about;
  if (mood && happens(mood->read_errors) && is_on_card(fd, &about)) return fail(EIO);
  return syscall(SYS_pread64, fd, bytes, size, at);
}

int ftruncate64(int fd, off64_t size) {
  struct statx about;
  int error = before_write(fd, 0, 0);
  if (error) return fail(error);
  // What is cut off and grows again must not come back from the card.
  if (is_on_card(fd, &about) && (size_t)size < about.stx_size) before_write(fd, 1, size);
  return syscall(SYS_ftruncate, fd, size);
}

// Gives the error that a change to this name meets.
static int before_naming(const char *path) {
  if (!is_path_on_card(path)) return 0;
  return mood->is_read_only ? EROFS : happens(mood->write_errors) ? EIO : 0;
}

static int open_on_card(const char *path, int flags, va_list rest) {
  int mode = flags & O_CREAT ? va_arg(rest, int) : 0;
  int error = (flags & O_ACCMODE) == O_RDONLY ? 0 : before_naming(path);
  return error ? fail(error) : syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

int open(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int fd = open_on_card(path, flags, rest);
  va_end(rest);
  return fd;
}
int open64(const char *path, int flags, ...) __attribute__((alias("open")));

int rename(const char *from, const char *to) {
  int error = before_naming(from);
  return error ? fail(error) : renameat(AT_FDCWD, from, AT_FDCWD, to);
}

int unlink(const char *path) {
  int error = before_naming(path);
  return error ? fail(error) : unlinkat(AT_FDCWD, path, 0);
}

static void keep_names(int fd, const struct statx *about) {
  char draft[PATH_MAX], path[PATH_MAX], id[64], suffix[32];
  snprintf(suffix, sizeof suffix, ".%d", gettid());
  FILE *listing = fopen(entry(about, suffix, draft), "we");
  DIR *folder = fdopendir(openat(fd, ".", O_RDONLY | O_CLOEXEC));
  struct statx child;
  for (struct dirent *item; (item = readdir(folder));) {
    if (item->d_name[0] == '.' || describe(fd, item->d_name, &child) || S_ISSOCK(child.stx_mode)) continue;
    fprintf(listing, "%s %s%s\n", id_of(&child, id), item->d_name, S_ISDIR(child.stx_mode) ? "/" : "");
  }
  closedir(folder);
  fclose(listing);
  renameat(AT_FDCWD, draft, AT_FDCWD, entry(about, "", path));
}

static void keep_attributes(int from, int to) {
  char names[1024], value[256];
  ssize_t size = flistxattr(from, names, sizeof names);
  for (char *name = names; name < names + size; name += strlen(name) + 1) {
    ssize_t length = fgetxattr(from, name, value, sizeof value);
    if (length >= 0) fsetxattr(to, name, value, length, 0);
  }
}

static void keep_pages(int fd, const struct statx *about, int is_lost) {
  char path[PATH_MAX], bytes[PAGE];
  size_t pages = (about->stx_size + PAGE - 1) / PAGE;
  char *marks = calloc(pages + 1, 1);
  snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
  int source = open_raw(path, O_RDONLY);
  int is_new = access(entry(about, "", path), F_OK) != 0;
  int copy = open_raw(path, O_WRONLY | O_CREAT);
  int dirty = open_raw(entry(about, ".dirty", path), O_RDWR | O_CREAT);
  syscall(SYS_pread64, dirty, marks, pages, 0);
  for (size_t page = 0; page < pages && !is_lost; page++) {
    long size = is_new || marks[page] ? syscall(SYS_pread64, source, bytes, PAGE, page * PAGE) : 0;
    if (size > 0) write_raw(copy, bytes, size, page * PAGE);
  }
  keep_attributes(source, copy);
  syscall(SYS_ftruncate, copy, about->stx_size);
  syscall(SYS_ftruncate, dirty, 0);
  close(source), close(copy), close(dirty), free(marks);
}

int fsync(int fd) {
  struct statx about;
  if (!is_on_card(fd, &about)) return syscall(SYS_fsync, fd);
  if (mood->is_read_only) return fail(EROFS);
  if (mood->lies && !strstr(path_of(fd, (char[PATH_MAX]){0}), "/live/output")) return 0;
  // SQLite syncs the folder straight after a new log, and ignores the result. So that is the one to fail.
  static _Thread_local int follows_log;
  int fails = happens(mood->sync_errors) || (mood->sync_errors && follows_log && S_ISDIR(about.stx_mode));
  follows_log = !fails && strstr(path_of(fd, (char[PATH_MAX]){0}), "-wal");
  if (S_ISREG(about.stx_mode)) keep_pages(fd, &about, fails);
  if (S_ISDIR(about.stx_mode) && !fails) keep_names(fd, &about);
  return fails ? fail(EIO) : 0;
}
int fdatasync(int fd) __attribute__((alias("fsync")));
