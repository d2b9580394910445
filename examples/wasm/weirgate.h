/* What a module may import from the agent. docs/extensions.md describes each. */
#define IMPORT(name) __attribute__((import_module("weirgate"), import_name(#name)))
#define EXPORT(name) __attribute__((export_name(#name)))

/* These copy at most `room` bytes, and give the whole length. An attribute that is not there gives -1. */
IMPORT(content) int content(void *to, unsigned room);
IMPORT(config) int config(void *to, unsigned room);
IMPORT(attribute) int attribute(const char *name, unsigned length, void *to, unsigned room);

/* These hold for all that is emitted afterwards for this record. */
IMPORT(set_attribute) void set_attribute(const char *name, unsigned name_length, const char *text, unsigned length);
IMPORT(set_port) void set_port(const char *name, unsigned length);

IMPORT(emit) void emit(const void *bytes, unsigned length);
IMPORT(emit_json) void emit_json(const char *text, unsigned length);
IMPORT(pass) void pass(void);
IMPORT(fail) void fail(const char *reason, unsigned length);
IMPORT(log) void log_warning(const char *text, unsigned length);

/* A string literal as an address and a length. */
#define TEXT(literal) literal, sizeof(literal) - 1
