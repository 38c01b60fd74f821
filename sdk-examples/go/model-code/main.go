// Runs a model's code, which calls a local HTTPS server with a token that it cannot read.
//
//	TOKEN=made-up API_PORT=8443 API_CA=ca.pem model-code
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"cloche.invalid/cloche"
)

const code = `
import os, urllib.request
print("the guest holds", os.environ["TOKEN"])
headers = {"Authorization": "Bearer " + os.environ["TOKEN"]}
urllib.request.urlopen(urllib.request.Request(os.environ["API"], headers=headers)).read().decode().strip()
`

func main() {
	ctx, api := context.Background(), "api.test:"+os.Getenv("API_PORT")
	sandbox, err := cloche.Create(ctx, cloche.Options{
		Secrets: []cloche.Secret{{Name: "TOKEN", Hosts: []string{api}}},
		Env:     map[string]string{"API": "https://" + api + "/whoami"},
		// Only a server on this machine needs these two.
		Resolve:    map[string]string{"api.test": "127.0.0.1"},
		UpstreamCA: []string{os.Getenv("API_CA")},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer sandbox.Close()

	result, err := sandbox.RunCodeWith(ctx, code, cloche.RunCodeOptions{Timeout: time.Minute})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(result.Stdout)
	if result.Error != nil {
		log.Fatal(result.Error.Traceback)
	}
	fmt.Println("the API says", result.Value)
}
