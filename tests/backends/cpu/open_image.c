/* Prints what a program gives for 1.5, or why it cannot run, and then the CPU's features. */
#include <stdio.h>

#include "internal.h"
#include "program.h"

int main(void) {
    float x = 1.5f, y = 0;
    tsm_array input = {&x, {0}}, output = {&y, {0}};
    tsm_session *session;
    int status = tsm_open(&program_image, 1, &session);
    if (status == TSM_OK) status = tsm_call(session, &input, &output);
    if (status == TSM_OK) printf("%g\n", y);
    else puts(tsm_explain(&program_image, status));
    const char *name;
    for (size_t i = 0; (name = tsm_feature_name(i)); i++)
        printf("%c%s\n", tsm_lacks_feature(name) ? '-' : '+', name);
    return 0;
}
