/* Decodes a radio sensor's frame into a record for each reading.
 *
 * A frame is readings of three bytes: a channel, and tenths of a degree as a big-endian signed number.
 */
#include "weirgate.h"

enum { READING_BYTES = 3, MOST_READINGS = 80 };

static char *put_text(char *end, const char *text) {
    while (*text) *end++ = *text++;
    return end;
}

static char *put_number(char *end, unsigned number) {
    if (number >= 10) end = put_number(end, number / 10);
    *end++ = (char)('0' + number % 10);
    return end;
}

EXPORT(process) void process(void) {
    unsigned char frame[READING_BYTES * MOST_READINGS];
    int length = content(frame, sizeof frame);
    if (length == 0 || length > (int)sizeof frame || length % READING_BYTES != 0) {
        fail(TEXT("the frame is not 1 to 80 readings of three bytes"));
        return;
    }
    for (const unsigned char *reading = frame; reading < frame + length; reading += READING_BYTES) {
        int tenths = (short)(reading[1] << 8 | reading[2]);
        unsigned size = (unsigned)(tenths < 0 ? -tenths : tenths);
        char json[48];
        char *end = put_number(put_text(json, "{\"channel\":"), reading[0]);
        end = put_number(put_text(end, tenths < 0 ? ",\"temp\":-" : ",\"temp\":"), size / 10);
        end = put_text(put_number(put_text(end, "."), size % 10), "}");
        emit_json(json, (unsigned)(end - json));
    }
}
