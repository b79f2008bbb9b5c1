#pragma once

#include <netinet/in.h>

#include "container/children.h"

void origin_note_script(const struct child *script, enum wire_origin origin); /* NULL at its end */
/* Of a socket in that network. `server` is NULL for UDP. */
char origin_of(unsigned network, const struct sockaddr_in *client,
               const struct sockaddr_in *server);
/* A client may have closed its socket by the time that we accept it. Recalling forgets. */
void origin_remember(unsigned network, const struct sockaddr_in *client,
                     const struct sockaddr_in *server);
char origin_recall(unsigned network, const struct sockaddr_in *client,
                   const struct sockaddr_in *server);
