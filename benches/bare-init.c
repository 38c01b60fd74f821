/* The init of a bare boot: it ends the machine at once. */
#include <sys/reboot.h>

void _start(void) { reboot(RB_AUTOBOOT); }
